"""The shapes of a program's inputs and outputs, and the caches among them that grow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from grammar.diagnostics import BadInput
from grammar.types import size_of as bytes_per
from lowering.launch.lengths import read_sizes
from lowering.launch.tables import Table
from lowering.recording.inference.lengths import Length, Rows
from lowering.recording.inference.outputs import Output
from lowering.recording.inference.program import Bound, Program, Shape, Step, plus
from lowering.recording.inference.sources import Role, Source, Value, Values
from lowering.recording.inference.uniforms import Knob
from lowering.recording.traces.events import ROUNDING
from lowering.recording.traces.memory import (
    Piece,
    Pieces,
    Zeros,
    bytes_of,
    cut,
    from_host,
    is_blank,
    joined,
)


def rows_of(source: Source, length: Length | None) -> Rows | None:
    return length.rows.get(source.versions[length.longest][0].origin) if length else None


def varying_shapes(
    sources: Sequence[Source], steps: Sequence[Step], length: Length | None, knob: Knob | None
) -> Iterator[tuple[str, Shape]]:
    ends: dict[Value, int] = {}
    for piece in (piece for step in steps for bound in step.bindings for piece in bound.before):
        ends[piece.origin] = max(ends.get(piece.origin, 0), piece.offset + piece.size)
    for source in (source for source in sources if source.role is not Role.WEIGHT):
        if length and knob and (rows := rows_of(source, length)):
            # The last vec4 that is bound may reach past the rows that were meant.
            bound = -(-ends.get(source, 0) // (bytes_per(source.scalar) * rows.inner))
            extent = rows.extent if rows.outer > 1 or rows.square else bound
            axis = plus(knob.name, extent - length.limit)
            shape = rows.outer, axis, axis if rows.square else rows.inner
            yield source.name, tuple(each for each in shape if each != 1)


def with_shapes(program: Program, shapes: Mapping[str, Shape]) -> Program:
    """The user's shapes. One may leave out the zeros with which an upload was rounded up."""
    length, sizes = program.length, dict[Value, int]()
    limits = {length.name: length.maximum or 0} if length else {}
    given = Table(shapes, "", label="--shape")
    extents, _, named = read_sizes(given, Table(limits, ""), Table({}, ""))
    for source in (source for source in program.sources if source.name in shapes):
        if (source.name in program.shapes) != bool(named and source.name in named.axes):
            usual = ",".join(map(str, program.shapes.get(source.name, ())))
            help = f"one axis of it follows the length, as in {usual}" if usual else ""
            raise BadInput(f"--shape: that of `{source.name}` is not as it varied", help=help)
        size = sizes[source] = math.prod(extents[source.name]) * bytes_per(source.scalar)
        tails = (cut(version, size, source.size) for version in source.versions)
        if size > source.size or (source.size - size < ROUNDING and not all(map(is_blank, tails))):
            count = source.size // bytes_per(source.scalar)
            raise BadInput(f"--shape: `{source.name}` held {count} values of {source.scalar}")

    def shortened(piece: Piece[Value]) -> Values:
        end = piece.offset + piece.size
        spare = end - sizes.get(piece.origin, end)
        if not 0 < spare < min(ROUNDING, piece.size):
            return (piece,)
        return replace(piece, size=piece.size - spare), Piece(Zeros(), 0, spare)

    def bindings(step: Step) -> Iterator[Bound]:
        for bound in step.bindings:
            yield replace(bound, before=joined(p for each in bound.before for p in shortened(each)))

    steps = tuple(replace(step, bindings=tuple(bindings(step))) for step in program.steps)
    return replace(program, steps=steps, shapes={**program.shapes, **shapes})


def handed_back(
    sources: Sequence[Source], outputs: Sequence[Output], length: Length | None
) -> Iterator[tuple[str, str]]:
    """A cache may go through the host: a run is given what was read back from the one before."""
    for source in sources:
        if length and source.role is Role.INPUT and rows_of(source, length):
            runs = [n for n, (a, b) in enumerate(pairwise(length.series)) if b > a]
            for output in outputs:
                if runs and all(is_given_again(output.recorded, run, source) for run in runs):
                    yield source.name, output.name
                    break


def is_given_again(recorded: Mapping[int, Pieces], run: int, source: Source) -> bool:
    given = source.versions[run + 1]
    if run not in recorded or not from_host(given):
        return False
    return bytes_of(given).rstrip(b"\0") == bytes_of(recorded[run]).rstrip(b"\0")
