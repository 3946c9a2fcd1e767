"""Tables for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

WIDEST_COLUMN = 48


def columns(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """One line a row, aligned. Cells hold users' text, so control characters become `?`."""
    cells = [[_one_line(str(cell)) for cell in row] for row in rows]
    widths = [
        min(max(map(len, column)), WIDEST_COLUMN) for column in zip_longest(*cells, fillvalue="")
    ]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells)


def _one_line(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
