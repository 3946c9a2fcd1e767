"""Where each byte of each buffer comes from, as the commands of a pipeline run."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter

from grammar.frozen import frozen
from lowering.byte_map import ByteMap, Stretch


@frozen
class Result:
    """What the command at `position` leaves in one of its bindings."""

    position: int
    variable: str


@frozen
class Input:
    """What the model's caller puts in a buffer."""

    buffer: str


@frozen
class Weight:
    buffer: str


Source = Result | Input | Weight


@frozen
class Piece(Stretch[Source | None]):
    """Without a source it holds zeros. `writer` is the command that stored or copied it here."""

    source: Source | None = None
    writer: Result | None = None


@dataclass(slots=True)
class Buffer(ByteMap[Piece]):
    """`pieces` were written, or are weights. `extent` is the end of the last sized write."""

    name: str
    is_input: bool = False
    is_written: bool = False
    extent: int = 0

    def contents(self, start: int, end: int) -> tuple[Piece, ...]:
        """Every byte of a range. What nothing wrote is the caller's, or else zero."""
        source = Input(self.name) if self.is_input else None
        filling = [Piece(low, high, source, low) for low, high in self.gaps(start, end)]
        return tuple(sorted([*self.known(start, end), *filling], key=attrgetter("start")))
