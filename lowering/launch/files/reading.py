"""Users' files as bytes, text or tables. Whatever goes wrong is a message that names the file."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput, Span, Unsupported
from grammar.text import decode

MAX_TEXT_BYTES = 64 << 20
PARSER_RECURSION_LIMIT = 1000


def unreadable(path: Path, error: OSError | ValueError) -> BadInput:
    reason = getattr(error, "strerror", None) or str(error)
    return BadInput(f"cannot read {path}: {reason[:1].lower()}{reason[1:]}")


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(-1 if limit is None else limit + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if limit is not None and len(data) > limit:
        raise Unsupported(f"{path} is larger than the limit of {limit >> 20} MiB")
    return data


def read_text(path: Path) -> str:
    return decode(read_bytes(path, MAX_TEXT_BYTES), str(path))


@contextmanager
def _shallow() -> Iterator[None]:
    """A compile raises the recursion limit, and JSON's scanner would then overflow the C stack."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(min(before, PARSER_RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def parse_toml(text: str, file: str) -> dict[str, Any]:
    import tomllib

    try:
        with _shallow():
            return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r" \(at line (\d+), column (\d+)\)$", str(error))
        line, column = map(int, place.groups()) if place else (text.rstrip().count("\n") + 1, 1)
        reason = str(error)[: place.start() if place else None]
        escapes = "write paths with `/`, or between single quotes" if "\\" in reason else ""
        raise BadInput(
            f"not valid TOML: {reason}", line_span(text, file, line, column), help=escapes
        ) from None


def parse_json(text: str, file: str) -> Any:
    import json

    try:
        with _shallow():
            return json.loads(text)
    except json.JSONDecodeError as error:
        span = line_span(text, file, error.lineno, error.colno)
        raise BadInput(f"not valid JSON: {error.msg}", span) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not valid JSON: {error}") from None


def line_span(text: str, file: str, line: int, column: int) -> Span:
    lines = text.split("\n")
    return Span(file, line, column, 1, lines[min(line, len(lines)) - 1].rstrip("\r"))
