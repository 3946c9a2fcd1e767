"""Cuts each binding down to its tensor: the bytes that were meant, without a pool's padding.

    a binding of 64 bytes     [ 40 that a kernel wrote | 8 read with the last vec4 | 16 stale ]
    in the manifest           [ 40 of that result      | 8 zeros                   ]

A binding ends where its kernel stops reading and writing. It is longer only if a later step, or
the host, takes more of it than the kernel wrote, and so sees what lay there before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from grammar.types import is_runtime_sized, round_up, runtime_array
from grammar.types import size_of as bytes_per
from lowering.recording.inference.footprints import Footprint
from lowering.recording.inference.sources import (
    Kind,
    Site,
    Sources,
    Values,
    cells_of,
    is_constant,
)
from lowering.recording.traces.events import ROUNDING
from lowering.recording.traces.memory import (
    Origin,
    Piece,
    Pieces,
    Upload,
    Written,
    Zeros,
    cut,
    is_blank,
    joined,
    size_of,
)


@dataclass(eq=False, slots=True)
class Access:
    """One binding of one step. Without a `footprint`, the step may touch all of it.

    The bytes of `size` that are `unseen` hold nothing that the step needs.
    """

    site: Site
    is_loaded: bool
    is_kept: bool
    footprint: Footprint | None
    size: int = 0
    unseen: tuple[int, int] = (0, 0)

    @property
    def variable(self) -> str:
        return self.site.uses[0].variable.name

    @property
    def is_stored(self) -> bool:
        return self.site.uses[0].is_stored

    @property
    def whole(self) -> int:
        return self.site.uses[0].range.size

    @property
    def written(self) -> tuple[int, int]:
        return (
            self.footprint.writes.get(self.variable, (0, 0)) if self.footprint else (0, self.whole)
        )

    @property
    def reach(self) -> int:
        """Where the last element that is touched ends."""
        if not self.footprint:
            return self.whole
        end = max(self.written[1], self.footprint.reads.get(self.variable, (0, 0))[1])
        return self.rounded(end)

    def rounded(self, end: int) -> int:
        """Up to a size that the variable can be bound to."""
        type_ = self.site.uses[0].variable.type
        start, stride = runtime_array(type_) if is_runtime_sized(type_) else (0, bytes_per(type_))
        return min(round_up(start + round_up(max(end - start, 1), stride), 4), self.whole)

    def seen(self) -> list[Site]:
        """The parts before and after what is `unseen`."""
        start, end = self.unseen
        return [self.site.cut(0, start), self.site.cut(end, self.size - end)]


class Extents:
    """`accesses_of` gives those of a step, by its launch in the first run or in the set-up."""

    def __init__(self, sources: Sources, accesses_of: Callable[[int], Sequence[Access]]) -> None:
        self.sources = sources
        self.accesses_of = accesses_of
        self.settled: set[int] = set()
        self.meant: dict[Access, int] = {}

    def writer(self, piece: Piece[Origin]) -> Access | None:
        """Of a piece that any run, or the set-up, wrote."""
        value = self.sources.counterpart(piece)
        accesses = self.accesses_of(value.launch) if value else ()
        return next((each for each in accesses if value and each.variable == value.variable), None)

    def settle(self, number: int) -> None:
        """Sizes the bindings of a step, and those of the steps that it takes more from."""
        if number in self.settled:
            return
        self.settled.add(number)
        accesses = self.accesses_of(number)
        for access in accesses:
            self.measure(access)
        for access in accesses:
            self.require_seen(access)

    def measure(self, access: Access) -> None:
        access.size = max(access.size, access.reach)
        footprint, name = access.footprint, access.variable
        if not footprint:
            return
        if access.is_loaded:
            self.share_upload(access)
            self.share_result(access)
        if not access.is_loaded and name in footprint.filled:
            access.unseen = access.written
        elif access.is_loaded and not access.is_stored and (end := self.meant_in(access)):
            if name in footprint.picked:
                access.size = access.rounded(end)
            cells = cells_of([use.before for use in access.site.cut(0, access.size).uses])
            # A weight stays in one piece, so that the kernel has it as a constant.
            if not all(self.sources.kind_of(c) is Kind.HOST and is_constant(c) for c in cells):
                access.unseen = end, max(access.size, end)

    def share_upload(self, access: Access) -> None:
        """A step that reads a part of an upload is bound to all of it: that is the tensor."""
        heads = [use.before[0] for use in access.site.uses]
        sizes = {head.size if isinstance(head.origin, Upload) else 0 for head in heads}
        if len(sizes) == 1 and (size := sizes.pop()) >= access.size + ROUNDING:
            access.size = access.rounded(size)

    def share_result(self, access: Access) -> None:
        """So is one that reads most of a result, as a window with a stride does."""
        head = access.site.uses[0].before[0]
        if not access.is_stored and not head.offset and (writer := self.writer(head)):
            end = min(self.meant_by(writer), head.size)
            if access.size + ROUNDING <= end <= 2 * access.size:
                access.size = access.rounded(end)

    def require_seen(self, access: Access) -> None:
        for site in access.seen():
            for cell in self.sources.cells(site, access.is_loaded or access.is_kept):
                kind = self.sources.kind_of(cell)
                for piece in cell if kind in (Kind.RESULT, Kind.CARRIED) else ():
                    self.require(piece)
                if kind is Kind.CARRIED and access.unseen[1] < access.size:
                    self.share_state(access, cell[-1])

    def share_state(self, access: Access, piece: Piece[Origin]) -> None:
        """A step that reads a part of a state is bound to all of it, so that there is one state."""
        writer, before = self.writer(piece), access.site.uses[-1].before[0]
        if writer and before.origin == piece.origin and not before.offset:
            self.widen(access, min(writer.size, before.size))

    def require(self, piece: Piece[Origin]) -> None:
        if writer := self.writer(piece):
            self.settle(writer.site.numbers[0])
            self.widen(writer, piece.offset + piece.size)

    def widen(self, access: Access, end: int) -> None:
        if end > access.size:
            access.size = access.rounded(end)
            self.require_seen(access)

    def contents(self, access: Access) -> Values:
        first, last = (
            self.sources.contents(site, access.is_loaded or access.is_kept)
            for site in access.seen()
        )
        gap: Values = (Piece(Zeros(), 0, access.unseen[1] - access.unseen[0]),)
        return joined(piece for piece in (*first, *gap, *last) if piece.size)

    def meant_in(self, access: Access) -> int | None:
        """Where the tensor ends that a step reads, if the step reaches into padding after it."""
        assert access.footprint
        size, is_picked = access.reach, access.variable in access.footprint.picked
        if not is_runtime_sized(type_ := access.site.uses[0].variable.type):
            return None
        stride = runtime_array(type_)[1]
        versions = [cut(use.before, 0, size) for use in access.site.uses]
        least = 1 if is_picked else size - min(stride, ROUNDING) + 1
        ends = {next((e for e in self.ends_in(each) if e >= least), size) for each in versions}
        if len(ends) > 1 or (end := ends.pop()) == size:
            return None
        tails = [self.shown(cut(each, end, size - end)) for each in versions]
        if size - end >= ROUNDING and all(map(is_blank, tails)):
            return None  # an index may be meant to find zeros there
        return end if self.is_spare(tails, end, access.site.numbers) else None

    def ends_in(self, pieces: Pieces) -> Iterator[int]:
        position = 0
        for piece in pieces:
            writer = self.writer(piece)
            meant = self.meant_by(writer) - piece.offset if writer else piece.size
            yield position + min(max(meant, 0), piece.size)
            position += piece.size

    def meant_by(self, writer: Access) -> int:
        """Where the tensor ends that a step writes. A lane that is made from padding is padding."""
        if writer not in self.meant:
            self.meant[writer] = end = writer.written[1]
            mirrored = writer.footprint.mirrors.get(writer.variable, ()) if writer.footprint else ()
            ends = {
                self.meant_in(each) if each.footprint and each.reach == end else None
                for each in self.accesses_of(writer.site.numbers[0])
                if each.variable in mirrored
            }
            if len(ends) == 1:
                self.meant[writer] = ends.pop() or end
        return self.meant[writer]

    def shown(self, pieces: Pieces) -> Pieces:
        """What is really there: older bytes show where a kernel did not reach."""
        found: list[Piece[Origin]] = []
        pending = list(reversed(pieces))
        while pending:
            piece = pending.pop()
            writer, end = self.writer(piece), piece.offset + piece.size
            if not writer or end <= self.meant_by(writer):
                found.append(piece)
                continue
            assert isinstance(piece.origin, Written)
            meant = min(max(self.meant_by(writer), piece.offset), end)
            written = min(max(writer.written[1], piece.offset), end)
            found += [Piece(piece.origin, piece.offset, meant - piece.offset)]
            found += [Piece(Zeros(), 0, written - meant)]
            before = self.sources.timeline.writer_of(piece.origin).before
            pending += reversed(cut(before, written, end - written))
        return tuple(piece for piece in found if piece.size)

    def is_spare(self, tails: Sequence[Pieces], start: int, numbers: Sequence[int]) -> bool:
        """Whether the bytes from `start` of a buffer hold, in each run, only zeros and stale data.

        Stale data is the rest of a tensor that was used, and whose beginning has been overwritten.
        """
        if all(map(is_blank, tails)):
            return True
        if len(set(tails)) == 1 and len(tails) > 1:
            return False
        for tail, number, first in zip(tails, numbers, self.sources.routine.starts, strict=True):
            position = start
            for piece in tail:
                origin, is_rest = piece.origin, piece.offset == position
                position += piece.size
                if isinstance(origin, Zeros):
                    continue
                used = self.sources.first_loads.get(origin, number)
                was_used = used < number or origin in self.sources.read_back
                is_old = origin.launch < first if isinstance(origin, Written) else used < first
                is_small = size_of(tail) < ROUNDING
                if not (is_rest and was_used and (is_old or is_small)):
                    return False
        return True

    def result(self, values: Values) -> Values:
        """What the host read back, without the padding at its end."""
        last = values[-1]
        assert isinstance(last.origin, Written)
        writer = self.writer(Piece(last.origin, last.offset, last.size))
        assert writer
        end, meant = last.offset + last.size, self.meant_by(writer)
        if last.offset < meant < end:
            name, numbers = writer.variable, writer.site.numbers
            tails = [self.shown((Piece(Written(n, name), meant, end - meant),)) for n in numbers]
            if self.is_spare(tails, meant, [number + 1 for number in numbers]):
                values = cut(values, 0, size_of(values) - end + meant)
        for piece in values:
            if isinstance(piece.origin, Written):
                self.require(Piece(piece.origin, piece.offset, piece.size))
        return values
