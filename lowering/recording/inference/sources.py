"""Compares what one binding held in each run, to tell inputs, weights, state and results apart.

Bytes are followed by origin, not by buffer, so a program may take its buffers from a pool or an
arena, or swap two of them, and still be the same in every run. A `Written` of the first run
stands for that of every run.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from itertools import accumulate, groupby, pairwise

from grammar.frozen import frozen, frozen_by_identity
from grammar.types import Scalar, scalar_types
from lowering.recording.inference.choices import Choices, Names, plain
from lowering.recording.inference.runs import Routine
from lowering.recording.traces.events import Buffer
from lowering.recording.traces.memory import (
    Foreign,
    Origin,
    Piece,
    Pieces,
    Upload,
    Written,
    Zeros,
    cut,
    from_host,
    is_blank,
    joined,
    same_bytes,
    size_of,
)
from lowering.recording.traces.replay import Timeline, Use


class Role(Enum):
    INPUT = "input"
    WEIGHT = "weight"
    STATE = "state"
    UNKNOWN = "unknown"


class Kind(Enum):
    """What the runs say about a stretch of bytes."""

    RESULT = "a dispatch of the same run, or of the set-up, wrote it"
    HOST = "the host gave it"
    CARRIED = "the run before left it"
    FOREIGN = "something that a model cannot do wrote it"
    OUTSIDE = "comes from a dispatch that is neither in the same run nor in the one before"
    DIFFERS = "is put together differently from run to run"


@frozen_by_identity
class Source:
    """Bytes that a run starts with. `following` is what a run leaves in a state for the next."""

    name: str
    role: Role
    kind: Kind
    buffer: Buffer
    scalar: Scalar
    versions: tuple[Pieces, ...]
    following: tuple[Piece[Written], ...] = ()

    @property
    def size(self) -> int:
        return size_of(self.versions[0])


Value = Source | Written | Zeros
Values = tuple[Piece[Value], ...]
Cell = tuple[Piece[Origin], ...]
"""The same stretch of a binding in each run."""


def cells_of(versions: Sequence[Pieces]) -> Iterator[Cell]:
    """Splits the versions wherever any of them changes origin."""
    starts = [[0, *accumulate(piece.size for piece in pieces)] for pieces in versions]
    for start, end in pairwise(sorted({edge for edges in starts for edge in edges})):
        cell = []
        for pieces, edges in zip(versions, starts, strict=True):
            index = bisect_right(edges, start) - 1
            origin, offset = pieces[index].origin, pieces[index].offset + start - edges[index]
            cell.append(Piece(origin, 0 if isinstance(origin, Zeros) else offset, end - start))
        yield tuple(cell)


def versions_of(cells: Sequence[Cell]) -> tuple[Pieces, ...]:
    return tuple(joined(pieces) for pieces in zip(*cells, strict=True))


def is_constant(cell: Cell) -> bool:
    """Was it uploaded once? What is uploaded again may change, even if it never did."""
    return len(set(cell)) == 1


def is_zero(cell: Cell) -> bool:
    return all(isinstance(piece.origin, Zeros) for piece in cell)


def is_blank_in_all(versions: Sequence[Pieces]) -> bool:
    return all(map(is_blank, dict.fromkeys(versions)))


@frozen
class Site:
    """One binding of one step, in each run. `numbers` are the launches."""

    numbers: tuple[int, ...]
    uses: tuple[Use, ...]
    step: int

    @property
    def label(self) -> str:
        return plain(self.uses[0].range.buffer.label)

    @property
    def name(self) -> str:
        return self.label or plain(f"{self.uses[0].variable.name}_{self.step}")

    def name_of(self, origin: Origin, role: Role) -> str:
        """For what the binding starts with. A result that is stored there gets the plain label."""
        uploaded_to = plain(origin.label) if isinstance(origin, Upload) else ""
        if role is not Role.WEIGHT:
            return self.label or uploaded_to or self.uses[0].variable.name
        if not self.uses[0].is_stored:
            return self.label or uploaded_to or self.name
        return f"{self.name}.initial" if uploaded_to in ("", self.label) else uploaded_to

    @property
    def is_one_buffer(self) -> bool:
        return len({use.range for use in self.uses}) == 1

    def cut(self, offset: int, size: int) -> Site:
        """With only these bytes of what the binding held."""
        uses = (replace(use, before=cut(use.before, offset, size)) for use in self.uses)
        return replace(self, uses=tuple(uses))


class Sources:
    def __init__(
        self, timeline: Timeline, routine: Routine, choices: Choices, names: Names
    ) -> None:
        self.timeline = timeline
        self.routine = routine
        self.choices = choices
        self.names = names
        self.found: dict[tuple[Pieces, ...], Source] = {}
        self.first_loads: dict[Origin, int] = {}
        for number, launch in enumerate(timeline.launches):
            for use in launch.uses:
                for piece in use.before if use.is_loaded else ():
                    self.first_loads.setdefault(piece.origin, number)
        self.read_back = {piece.origin for read in timeline.readbacks for piece in read.pieces}

    def in_run(self, piece: Piece[Origin], run: int) -> Piece[Written] | None:
        """The first run's counterpart of a piece that run number `run` wrote."""
        if not isinstance(origin := piece.origin, Written) or self.routine.run_of(origin) != run:
            return None
        launch = origin.launch - self.routine.starts[run] + self.routine.starts[0]
        return Piece(Written(launch, origin.variable), piece.offset, piece.size)

    def counterpart(self, piece: Piece[Origin]) -> Written | None:
        """What stands for a piece that any run, or the set-up, wrote."""
        if first := self.in_run(piece, self.routine.run_of(piece.origin) or 0):
            return first.origin
        return piece.origin if isinstance(piece.origin, Written) and self.is_set_up(piece) else None

    def left_before(self, cell: Cell) -> list[Piece[Written]]:
        earlier = (self.in_run(piece, run - 1) for run, piece in enumerate(cell))
        return list(dict.fromkeys(piece for piece in earlier if piece))

    def is_set_up(self, piece: Piece[Origin]) -> bool:
        return isinstance(piece.origin, Written) and piece.origin.launch < self.routine.starts[0]

    def kind_of(self, cell: Cell) -> Kind:
        own = {self.in_run(piece, run) for run, piece in enumerate(cell)}
        if own != {None}:
            return Kind.RESULT if len(own) == 1 else Kind.DIFFERS
        if any(isinstance(piece.origin, Foreign) for piece in cell):
            return Kind.FOREIGN
        if carried := self.left_before(cell):
            return Kind.CARRIED if len(carried) == 1 else Kind.DIFFERS
        if from_host(cell):
            return Kind.HOST
        return Kind.RESULT if len(set(cell)) == 1 and self.is_set_up(cell[0]) else Kind.OUTSIDE

    def cells(self, site: Site, needed: bool) -> list[Cell]:
        """What the binding starts with. Unless that is `needed`, leftovers count as zeros."""
        cells = cells_of([use.before for use in site.uses])
        return [cell if needed else self.without_leftovers(cell, site) for cell in cells]

    def contents(self, site: Site, needed: bool) -> Values:
        values: list[Piece[Value]] = []
        for kind, group in groupby(self.cells(site, needed), self.kind_of):
            values += self.values_of(kind, list(group), site)
        return joined(values)

    def without_leftovers(self, cell: Cell, site: Site) -> Cell:
        """A cell of a binding that is only stored to, at the same places in every run.

        If the kernel leaves it alone, it shows through. It then holds what this run put there
        on purpose, or else what it held before the first run.
        """
        kind = self.kind_of(cell)
        if kind is Kind.RESULT or (kind is Kind.CARRIED and self.was_copied(cell, site)):
            return cell
        if kind is Kind.HOST and (len(set(cell)) == 1 or self.used_alike(cell, site)):
            return cell
        first = cell[0]
        is_unused = first.origin not in self.first_loads and first.origin not in self.read_back
        prepared = isinstance(first.origin, Upload) or (self.is_set_up(first) and is_unused)
        shown = first if prepared and site.is_one_buffer else Piece(Zeros(), 0, first.size)
        return (shown,) * len(cell)

    def was_copied(self, cell: Cell, site: Site) -> bool:
        return any(
            self.timeline.writer_of(piece.origin).range.buffer != use.range.buffer
            for piece, use in zip(cell, site.uses, strict=True)
            if isinstance(piece.origin, Written)
        )

    def used_alike(self, cell: Cell, site: Site) -> bool:
        """Whether the uploads were first loaded equally long ago, or not yet, in every run."""
        ages = {
            max(number - self.first_loads.get(piece.origin, number), 0)
            if isinstance(piece.origin, Upload)
            else 0
            for piece, number in zip(cell, site.numbers, strict=True)
        }
        return len(ages) == 1

    def values_of(self, kind: Kind, cells: list[Cell], site: Site) -> Iterator[Piece[Value]]:
        if kind is Kind.RESULT:
            for first, *_ in cells:
                assert isinstance(first.origin, Written)
                yield Piece(first.origin, first.offset, first.size)
        elif kind is Kind.HOST and self.is_mixed(cells):
            yield from (self.uploaded([cell], site) for cell in cells)
        elif kind is Kind.HOST and self.is_padded_source(cells):
            yield self.uploaded(cells[:1], site)
            yield Piece(Zeros(), 0, sum(cell[0].size for cell in cells[1:]))
        elif kind is Kind.HOST:
            yield self.uploaded(cells, site)
        else:
            following = [piece for cell in cells for piece in self.left_before(cell)]
            source = self.source(kind, versions_of(cells), site, joined(following))
            yield Piece(source, 0, source.size)

    def is_padded_source(self, cells: list[Cell]) -> bool:
        """Whether an upload that is already a tensor lies here, with only zeros after it."""
        is_padded = len(cells) > 1 and all(map(is_zero, cells[1:]))
        return is_padded and versions_of(cells[:1]) in self.found

    def is_mixed(self, cells: list[Cell]) -> bool:
        """Whether weights and inputs lie side by side, each uploaded in its own fixed place."""
        if len(cells) == 1 or any(len(pieces) != len(cells) for pieces in versions_of(cells)):
            return False
        return len({is_constant(cell) for cell in cells if not is_zero(cell)}) == 2

    def uploaded(self, cells: list[Cell], site: Site) -> Piece[Value]:
        versions = versions_of(cells)
        size, offset = size_of(versions[0]), 0
        if all(map(is_zero, cells)) or (site.uses[0].is_stored and is_blank_in_all(versions)):
            return Piece(Zeros(), 0, size)
        # All bindings into one upload share one tensor.
        uploads = [
            Piece(piece.origin, 0, piece.origin.content.size)
            for piece in cells[0]
            if isinstance(piece.origin, Upload) and piece.offset == cells[0][0].offset
        ]
        is_alike = len(uploads) == len(versions) and len({upload.size for upload in uploads}) == 1
        if len(cells) == 1 and is_alike:
            versions, offset = tuple((upload,) for upload in uploads), cells[0][0].offset
        return Piece(self.source(Kind.HOST, versions, site), offset, size)

    def source(
        self,
        kind: Kind,
        versions: tuple[Pieces, ...],
        site: Site,
        following: tuple[Piece[Written], ...] = (),
    ) -> Source:
        if versions not in self.found:
            role = Role.STATE if kind is Kind.CARRIED else Role.UNKNOWN
            if kind is Kind.HOST:
                # A uniform that is sent again unchanged holds sizes, as a rule.
                is_uniform = site.uses[0].variable.space == "uniform"
                is_fixed = same_bytes(versions) if is_uniform else len(set(versions)) == 1
                role = Role.WEIGHT if is_fixed else Role.INPUT
            name = self.names.claim(site.name_of(versions[0][0].origin, role))
            use = site.uses[0]
            scalar = scalar_types(use.variable.type)[0]
            source = Source(name, role, kind, use.range.buffer, scalar, versions, following)
            self.found[versions] = self.corrected(source)
        return self.found[versions]

    def corrected(self, source: Source) -> Source:
        if source.name in self.choices.inputs:
            return replace(source, role=Role.INPUT)
        if source.name in self.choices.constants:
            return replace(source, role=Role.WEIGHT)
        return source
