"""The bytes that each field of a step had in each run, and which fields pick from an input."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from grammar.frozen import frozen
from grammar.types import Scalar, size_of
from lowering.launch.assume.picks import maxima, pickers
from lowering.launch.assume.roles import roles_in
from lowering.launch.assume.search import Choice
from lowering.launch.assume.terms import Unknown
from lowering.launch.assume.trace import trace_kernels
from lowering.launch.parameters import fields_of, holds_parameters, override_values
from lowering.launch.step import Draft, Parameter
from lowering.launch.values import FORMATS
from lowering.recording.inference.choices import plain
from lowering.recording.traces.effects import Effects, covers
from lowering.recording.traces.memory import Pieces, bytes_of, cut, from_host, same_bytes
from lowering.recording.traces.replay import Launch, Use

Series = tuple[bytes, ...]
"""The bytes of one or more scalars, in each run."""
Origins = tuple[Pieces, ...]
"""Where the bytes of a scalar came from, in each run."""


@frozen
class Reading:
    """The recorded bytes of a field, by scalar, and the uploads that they came in."""

    field: Parameter
    lanes: tuple[Series, ...]
    used: bool
    shapes: bool
    origins: tuple[Origins, ...]

    @property
    def is_sent_again(self) -> bool:
        return self.used and any(len(set(lane)) > 1 for lane in self.origins)

    @property
    def changes(self) -> bool:
        return self.used and any(len(set(lane)) > 1 for lane in self.lanes)


def numbers(data: bytes, scalar: Scalar) -> list[int | float]:
    return [number for (number,) in struct.iter_unpack(FORMATS[scalar.name], data)]


def has_params(uses: Sequence[Use], effects: Effects, constants: Collection[str]) -> bool:
    """Whether a binding is given as params, not as a buffer. A constant table of sizes is."""
    variable = uses[0].variable
    fields = fields_of(variable)
    if not fields or not all(from_host(use.before) for use in uses):
        return False
    shapes = any(
        not field.scalar.is_float and covers(effects.shaping, variable, field.offsets[0])
        for field in fields
    )
    is_frozen = (plain(uses[0].range.buffer.label) or variable.name) in constants
    is_fixed = len({use.before for use in uses}) == 1 or is_frozen
    return holds_parameters(variable) or (
        shapes and is_fixed and same_bytes(use.before for use in uses)
    )


def readings_of(runs: Sequence[Launch], constants: Collection[str] = ()) -> Iterator[Reading]:
    """The fields of one step, given its launch in each run."""
    effects = runs[0].kernel.effects
    for uses in zip(*(launch.uses for launch in runs), strict=True):
        if not has_params(uses, effects, constants):
            continue
        variable = uses[0].variable
        size = size_of(variable.type)
        records = [bytes_of(cut(use.before, 0, size)).ljust(size, b"\0") for use in uses]
        for member in fields_of(variable):
            width, start = size_of(member.scalar), member.offsets[0]
            lanes = tuple(tuple(data[at : at + width] for data in records) for at in member.offsets)
            shapes = not member.scalar.is_float and covers(effects.shaping, variable, start)
            origins = tuple(tuple(cut(u.before, at, width) for u in uses) for at in member.offsets)
            yield Reading(member, lanes, covers(effects.used, variable, start), shapes, origins)


def picked_rooms(
    runs: Sequence[Launch], readings: Sequence[Reading]
) -> Iterator[tuple[Origins, int]]:
    """Each scalar that is sent again unchanged and picks a part of an input, and its limit."""
    launch = runs[0]
    inputs = [
        uses[0].variable.name
        for uses in zip(*(each.uses for each in runs), strict=True)
        if uses[0].is_loaded
        and uses[0].variable.space == "storage"
        and all(from_host(use.before) for use in uses)
        and len({use.before for use in uses}) > 1
    ]
    lanes = {
        Unknown(reading.field.variable, reading.field.scalar, offset): (series, origins)
        for reading in readings
        if reading.shapes and reading.is_sent_again
        for offset, series, origins in zip(
            reading.field.offsets, reading.lanes, reading.origins, strict=True
        )
    }
    if not (inputs and lanes and launch.workgroups):
        return
    fields = [
        replace(
            r.field, values=tuple(numbers(b"".join(lane[0] for lane in r.lanes), r.field.scalar))
        )
        if not (r.shapes and r.is_sent_again)
        else r.field
        for r in readings
    ]
    overrides = override_values(launch.overrides, launch.kernel.module.overrides)
    sizes = {use.variable.name: use.range.size for use in launch.uses}
    trace = trace_kernels(
        [Draft(launch.kernel.entry, tuple(fields), overrides, launch.workgroups, sizes, None)]
    )
    values = {u: int(max(numbers(b"".join(series), u.scalar))) for u, (series, _) in lanes.items()}
    choice = Choice(values, roles_in(trace).of)
    steady = [u for u in pickers(trace, choice, inputs) if len(set(lanes[u][0])) == 1]
    for unknown, room in maxima(trace, choice, steady, sizes).items():
        yield lanes[unknown][1], room
