"""Makes runs of different sizes alike, so that the rest of the inference can compare them.

In: a timeline, and runs in it that are wired alike. Out: a timeline in which each of those runs has
the kernels, sizes and uniforms of the longest, but its own inputs, state and results. An upload of
6 ids then reads as one of 20, whose last 14 are zeros.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from lowering.recording.inference.footprints import Footprint
from lowering.recording.inference.lengths import Length, Runs, length_of
from lowering.recording.inference.runs import data_uses, signature
from lowering.recording.traces.events import Content, Range
from lowering.recording.traces.memory import (
    Origin,
    Piece,
    Pieces,
    Upload,
    Written,
    Zeros,
    from_host,
    joined,
    same_bytes,
)
from lowering.recording.traces.replay import Launch, Readback, Timeline, Use


def made_alike(runs: Runs) -> tuple[Timeline, Length | None] | None:
    """None if the runs differ in a way that no length or uniform accounts for."""
    steps = map(runs.launches, range(runs.routine.length))
    is_exact = all(len(set(map(signature, versions))) == 1 for versions in steps)
    ports = runs.varying_ports()
    # Kernels that are told a count in one uniform, and nothing else, take it as a dynamic value.
    if ports and not (is_exact and len(runs.uniform_series()) <= 1):
        length = length_of(runs, ports)
        return Stretcher(runs, length).timeline(), length
    launches = list(runs.timeline.launches)
    for step in range(runs.routine.length):
        versions = runs.launches(step)
        if len(set(map(signature, versions))) == 1:
            continue
        # A kernel that is told how much there is to do is taken to guard against a wider launch.
        rests = {signature(replace(each, workgroups=None)) for each in versions}
        counts = [each.workgroups for each in versions if each.workgroups]
        if len(rests) > 1 or len(counts) < len(versions) or not has_changing_uniforms(versions):
            return None
        x, y, z = map(max, zip(*counts, strict=True))
        for start, each in zip(runs.routine.starts, versions, strict=True):
            launches[start + step] = replace(each, workgroups=(x, y, z))
    return replace(runs.timeline, launches=launches), None


def has_changing_uniforms(versions: Sequence[Launch]) -> bool:
    """Of launches of one kernel."""
    return any(
        uses[0].is_uniform
        and all(from_host(u.before) for u in uses)
        and not same_bytes(u.before for u in uses)
        for uses in zip(*(each.uses for each in versions), strict=True)
    )


def amounts(footprint: Footprint | None) -> object:
    ranges = (*footprint.reads.items(), *footprint.writes.items()) if footprint else ()
    return [(name, end - start) for name, (start, end) in ranges]


class Stretcher:
    def __init__(self, runs: Runs, length: Length) -> None:
        self.runs, self.length = runs, length
        self.starts, self.count = runs.routine.starts, runs.routine.length
        self.start, self.run_of = self.starts[length.longest], runs.routine.run_of
        self.given: dict[Origin, list[Origin]] = {}  # what each run has in place of the longest's
        self.shared: set[Origin] = set()
        for step in range(self.count):
            for uses in runs.bindings(step):
                self.note(uses)

    def note(self, uses: Sequence[Use]) -> None:
        heads = [use.before[0].origin for use in uses]
        own = heads[self.length.longest]
        self.shared |= set.intersection(*({piece.origin for piece in use.before} for use in uses))
        if self.runs.is_given(uses) and own not in self.given:
            self.given[own] = [self.widened(head, own) for head in heads]

    def widened(self, origin: Origin, like: Origin) -> Origin:
        if not isinstance(origin, Upload) or not isinstance(like, Upload):
            return self.renamed(origin)
        missing = like.content.size - origin.content.size
        padded = Content((*origin.content.parts, bytes(max(missing, 0))))
        return replace(origin, content=padded) if missing > 0 else origin

    def renamed(self, origin: Origin) -> Origin:
        """A result of some run, under the name that the longest's kernel has for it."""
        if not isinstance(origin, Written) or (run := self.run_of(origin)) is None:
            return origin
        launches, step = self.runs.timeline.launches, origin.launch - self.starts[run]
        pairs = zip(
            *(data_uses(launches[n]) for n in (origin.launch, self.start + step)), strict=True
        )
        names = {theirs.variable.name: ours.variable.name for theirs, ours in pairs}
        return replace(origin, variable=names[origin.variable])

    def timeline(self) -> Timeline:
        timeline = self.runs.timeline
        launches = list(timeline.launches)
        for step in range(self.count):
            for start, launch in zip(self.starts, self.stretched(step), strict=True):
                launches[start + step] = launch
        return replace(timeline, launches=launches, readbacks=list(self.readbacks()))

    def stretched(self, step: int) -> Iterator[Launch]:
        versions = self.runs.launches(step)
        longest = versions[self.length.longest]
        keeps_uniforms = self.is_of_one_size(versions)
        columns = []
        for index, use in enumerate(longest.uses):
            if not use.is_uniform:
                position = data_uses(longest).index(use)
                columns.append(list(self.binding([data_uses(each)[position] for each in versions])))
            elif keeps_uniforms and from_host(use.before):
                columns.append([each.uses[index] for each in versions])
            else:
                moved = (
                    self.moved(use.before, run, keeps_all=True) for run in range(len(versions))
                )
                columns.append([replace(use, before=before) for before in moved])
        for run, uses in enumerate(zip(*columns, strict=True)):
            yield replace(
                longest, uses=uses, computed_counts=self.moved(longest.computed_counts, run)
            )

    def is_of_one_size(self, versions: Sequence[Launch]) -> bool:
        """Then a uniform that changes is a position or data, and becomes an input as ever."""
        if len({(each.kernel, each.constants, each.workgroups) for each in versions}) > 1:
            return False
        if not has_changing_uniforms(versions):
            return True
        ends = self.length.longest, self.length.series.index(min(self.length.series))
        long, short = (amounts(self.runs.footprint(versions[run])) for run in ends)
        return bool(long) and long == short

    def binding(self, uses: Sequence[Use]) -> Iterator[Use]:
        """One that is the same range in every run, and holds what an earlier run left, stays so."""
        longest, heads = uses[self.length.longest], [use.before[0].origin for use in uses]
        stays = len({use.range for use in uses}) == 1 and any(
            isinstance(head, Written) and self.run_of(head) != run for run, head in enumerate(heads)
        )
        for run, use in enumerate(uses):
            own = (replace(piece, origin=self.renamed(piece.origin)) for piece in use.before)
            before = joined(own) if stays else self.moved(longest.before, run)
            place = Range(use.range.buffer, longest.range.offset, longest.range.size)
            yield replace(longest, range=place, before=before)

    def moved(self, pieces: Pieces, run: int, keeps_all: bool = False) -> Pieces:
        """What a run has where the longest has `pieces`. The leftovers of other runs are zeros."""

        def counterpart(origin: Origin) -> Origin:
            if origin in self.given:
                return self.given[origin][run]
            if isinstance(origin, Written) and self.run_of(origin) == self.length.longest:
                return replace(origin, launch=origin.launch - self.start + self.starts[run])
            return origin if keeps_all or origin in self.shared else Zeros()

        def parts(piece: Piece[Origin]) -> Iterator[Piece[Origin]]:
            """A cache ends with its last row, though the run before now seems to have left more."""
            rows = self.length.rows.get(piece.origin)
            kept = min(piece.size, max(rows.size - piece.offset, 0)) if rows else piece.size
            yield Piece(counterpart(piece.origin), piece.offset, kept)
            yield Piece(Zeros(), 0, piece.size - kept)

        return joined(part for piece in pieces for part in parts(piece) if part.size)

    def readbacks(self) -> Iterator[Readback]:
        """Each keeps the bytes that the host got, which are fewer than its pieces then cover."""
        filled = [each for each in self.runs.timeline.readbacks if each.pieces]
        found: dict[Origin, list[Readback]] = {}
        for each in filled:
            found.setdefault(self.renamed(each.pieces[0].origin), []).append(each)
        patterns = [
            each for origin, each in found.items() if self.run_of(origin) == self.length.longest
        ]
        for run, parts in product(range(len(self.starts)), patterns):
            origin = self.moved(parts[0].pieces, run)[0].origin
            for part, own in zip(parts, found.get(origin, ()), strict=False):
                pieces = self.moved(part.pieces, run)
                yield replace(own, pieces=pieces, source=part.source, copies=part.copies)
