"""Where each byte of each buffer comes from, as the commands of a pipeline run."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter


@dataclass(frozen=True, slots=True)
class Result:
    """What the command at `position` leaves in one of its bindings."""

    position: int
    variable: str


@dataclass(frozen=True, slots=True)
class Input:
    """What the model's caller puts in a buffer."""

    buffer: str


@dataclass(frozen=True, slots=True)
class Weight:
    buffer: str


Source = Result | Input | Weight


@dataclass(frozen=True, slots=True)
class Piece:
    """Bytes `start` to `end` of a buffer hold `source` from its byte `offset`, or zeros."""

    start: int
    end: int
    source: Source | None = None
    offset: int = 0
    writer: Result | None = None

    @property
    def size(self) -> int:
        return self.end - self.start

    def cut(self, start: int, end: int) -> Piece:
        start, end = max(start, self.start), min(end, self.end)
        return replace(self, start=start, end=end, offset=self.offset + start - self.start)


@dataclass(slots=True)
class Buffer:
    """`pieces` are in order and do not overlap. `extent` is the end of the last sized write."""

    name: str
    is_input: bool = False
    is_written: bool = False
    extent: int = 0
    pieces: list[Piece] = field(default_factory=list)

    def _overlapping(self, start: int, end: int) -> slice:
        first = bisect_right(self.pieces, start, key=attrgetter("end"))
        return slice(first, max(first, bisect_left(self.pieces, end, key=attrgetter("start"))))

    def known(self, start: int, end: int) -> list[Piece]:
        """The pieces in a range that were written, or are weights."""
        return [piece.cut(start, end) for piece in self.pieces[self._overlapping(start, end)]]

    def gaps(self, start: int, end: int) -> list[tuple[int, int]]:
        edges = [start, *(edge for p in self.known(start, end) for edge in (p.start, p.end)), end]
        return [
            (low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high
        ]

    def contents(self, start: int, end: int) -> tuple[Piece, ...]:
        """Every byte of a range. What nothing wrote is the caller's, or else zero."""
        source = Input(self.name) if self.is_input else None
        filling = [Piece(low, high, source, low) for low, high in self.gaps(start, end)]
        return tuple(sorted([*self.known(start, end), *filling], key=attrgetter("start")))

    def write(self, pieces: Iterable[Piece]) -> None:
        """Adjacent `pieces` replace what was in their range."""
        new = list(pieces)
        start, end = new[0].start, new[-1].end
        where = self._overlapping(start, end)
        old = self.pieces[where]
        before = [old[0].cut(0, start)] if old and old[0].start < start else []
        after = [old[-1].cut(end, old[-1].end)] if old and old[-1].end > end else []
        self.pieces[where] = [*before, *new, *after]
        self.is_written = True
