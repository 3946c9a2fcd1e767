"""The user's settings and corrections, and the names that they refer to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import field

from grammar.frozen import frozen

LENGTH = "length"
"""The name of the input that says how long a run is, where that varies."""
MAX_NAME_BYTES = 100
WINDOWS_DEVICE = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)


@frozen
class Choices:
    """`routine` and `runs` count from 1. No `runs` means all of them, as no `outputs` does.

    `names` replace those that are inferred, and the other choices go by the new ones.
    """

    routine: int = 1
    runs: tuple[range, ...] = ()
    inputs: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    dynamic: Mapping[str, int] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)


@frozen
class BrowserSettings:
    """Recording ends after `idle` seconds of quiet (never, if `headed`), or at `timeout`."""

    executable: str | None = None
    headed: bool = False
    idle: float = 5.0
    timeout: float | None = None
    flags: tuple[str, ...] = ()


def plain(label: str) -> str:
    """A label as a name that is safe as a file name on any system. It may be empty."""
    name = re.sub(r"[^\w.-]+", "_", label).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return WINDOWS_DEVICE.sub(r"\1_", name.strip("._-"))


class Names:
    """Hands out plain names that differ, even on a file system that ignores case.

    A name that is a key of `renamed` is handed out as its value, which no other then gets.
    """

    def __init__(self, taken: Iterable[str] = (), renamed: Mapping[str, str] | None = None) -> None:
        self.renamed = renamed or {}
        reserved = (name for name in self.renamed.values() if name not in self.renamed)
        self.taken = {name.casefold() for name in (*taken, *reserved)}
        self.claimed: list[str] = []
        self.counts: dict[str, int] = {}

    def claim(self, label: str) -> str:
        name = stem = plain(label) or "unnamed"
        while name.casefold() in self.taken:
            self.counts[stem] = self.counts.get(stem, 1) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name.casefold())
        self.claimed.append(name)
        return self.renamed.get(name, name)
