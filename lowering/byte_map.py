"""Where each byte of a buffer came from. A copy moves origins about, and makes no new value."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Generic, Self, TypeVar

from grammar.frozen import frozen

Source = TypeVar("Source")


@frozen
class Stretch(Generic[Source]):
    """Bytes `start` to `end` of a buffer hold `source` from its byte `offset`."""

    start: int
    end: int
    source: Source
    offset: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start

    def cut(self, start: int, end: int) -> Self:
        if start <= self.start and self.end <= end:
            return self
        start, end = max(start, self.start), min(end, self.end)
        return replace(self, start=start, end=end, offset=self.offset + start - self.start)


Part = TypeVar("Part", bound=Stretch[Any])


@dataclass(slots=True)
class ByteMap(Generic[Part]):
    """`pieces` are in order and do not overlap."""

    pieces: list[Part] = field(default_factory=list, kw_only=True)

    def _overlapping(self, start: int, end: int) -> slice:
        first = bisect_right(self.pieces, start, key=attrgetter("end"))
        return slice(first, max(first, bisect_left(self.pieces, end, key=attrgetter("start"))))

    def known(self, start: int, end: int) -> list[Part]:
        """The pieces in a range, cut to it."""
        return [piece.cut(start, end) for piece in self.pieces[self._overlapping(start, end)]]

    def gaps(self, start: int, end: int) -> list[tuple[int, int]]:
        edges = [start, *(edge for p in self.known(start, end) for edge in (p.start, p.end)), end]
        return [
            (low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high
        ]

    def write(self, pieces: Iterable[Part]) -> None:
        """Adjacent `pieces` replace what was in their range."""
        new = list(pieces)
        start, end = new[0].start, new[-1].end
        where = self._overlapping(start, end)
        old = self.pieces[where]
        before = [old[0].cut(0, start)] if old and old[0].start < start else []
        after = [old[-1].cut(end, old[-1].end)] if old and old[-1].end > end else []
        self.pieces[where] = [*before, *new, *after]
