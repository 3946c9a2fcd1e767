"""Uniform bytes as named params. A field that changes from run to run becomes a model input."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from grammar.diagnostics import BadInput
from grammar.types import Scalar, size_of
from lowering.launch.parameters import fields_of, holds_parameters, tails
from lowering.launch.step import Parameter
from lowering.launch.values import FORMATS
from nxpu_cli.capture.choices import Choices, Names
from nxpu_cli.capture.effects import Effects, covers
from nxpu_cli.capture.memory import bytes_of, cut, from_host, same_bytes
from nxpu_cli.capture.replay import Launch, Use

MAX_DYNAMIC = 2**31 - 1
Series = tuple[bytes, ...]
"""The bytes of one or more scalars, in each run."""


@dataclass(eq=False, slots=True)
class Knob:
    """A model input that stands for uniform fields. With a `maximum` it is a dynamic value."""

    name: str
    scalar: Scalar
    series: Series
    aliases: set[str] = field(default_factory=set)
    shapes: bool = False
    maximum: int | None = None

    @property
    def seen(self) -> list[int | float]:
        return [number for data in self.series for number in numbers(data, self.scalar)]


@dataclass(frozen=True, slots=True)
class Setting:
    """One field of one step. An item is a number or a knob; one knob may fill the whole field."""

    field: Parameter
    items: tuple[int | float | Knob, ...]
    is_used: bool = True

    @property
    def knobs(self) -> list[Knob]:
        return [item for item in self.items if isinstance(item, Knob)]


@dataclass(frozen=True, slots=True)
class Reading:
    """The recorded bytes of a field, by scalar."""

    field: Parameter
    lanes: tuple[Series, ...]
    used: bool
    shapes: bool

    @property
    def changes(self) -> bool:
        return self.used and any(len(set(lane)) > 1 for lane in self.lanes)


def numbers(data: bytes, scalar: Scalar) -> list[int | float]:
    return [number for (number,) in struct.iter_unpack(FORMATS[scalar.name], data)]


def has_params(uses: Sequence[Use], effects: Effects) -> bool:
    """Whether a binding is given as params, not as a buffer. A constant table of sizes is."""
    variable = uses[0].variable
    fields = fields_of(variable)
    if not fields or not all(from_host(use.before) for use in uses):
        return False
    shapes = any(
        not field.scalar.is_float and covers(effects.shaping, variable, field.offsets[0])
        for field in fields
    )
    return holds_parameters(variable) or (shapes and same_bytes(use.before for use in uses))


def readings_of(runs: Sequence[Launch]) -> Iterator[Reading]:
    """The fields of one step, given its launch in each run."""
    effects = runs[0].kernel.effects
    for uses in zip(*(launch.uses for launch in runs), strict=True):
        if not has_params(uses, effects):
            continue
        variable = uses[0].variable
        size = size_of(variable.type)
        records = [bytes_of(cut(use.before, 0, size)).ljust(size, b"\0") for use in uses]
        for member in fields_of(variable):
            width, start = size_of(member.scalar), member.offsets[0]
            lanes = tuple(tuple(data[at : at + width] for data in records) for at in member.offsets)
            shapes = not member.scalar.is_float and covers(effects.shaping, variable, start)
            yield Reading(member, lanes, covers(effects.used, variable, start), shapes)


class Uniforms:
    """The settings of all steps. Fields that change alike in every run share one knob."""

    def __init__(
        self, steps: Mapping[int, Sequence[Launch]], choices: Choices, names: Names
    ) -> None:
        self.choices = choices
        self.names = names
        self.knobs: dict[tuple[object, ...], Knob] = {}
        self.frozen: list[Knob] = []
        readings = {number: list(readings_of(runs)) for number, runs in steps.items()}
        every = [reading for step in readings.values() for reading in step]
        self.known = {tail for reading in every for tail in tails(reading.field.path)}
        opened = {id(r): self.opened(r, "") for r in every if r.changes}
        changing = {alias for knob in self.knobs.values() for alias in knob.aliases}
        asked = {*choices.inputs, *choices.dynamic} - changing
        for reading in every:
            name = next((tail for tail in tails(reading.field.path) if tail in asked), None)
            if name and reading.used and not reading.changes:
                opened[id(reading)] = self.opened(reading, name)
        for knob in self.knobs.values():
            self.known |= knob.aliases
            self.settle(knob)
        self.settings = {
            number: [self.setting(reading, opened.get(id(reading))) for reading in step]
            for number, step in readings.items()
        }

    def opened(self, reading: Reading, asked_as: str) -> tuple[int | float | Knob, ...]:
        """Lanes that shape the kernel open one by one, so that the others stay known."""
        if not reading.shapes or len(reading.lanes) == 1:
            series = tuple(map(b"".join, zip(*reading.lanes, strict=True)))
            return (self.knob(reading, series, "", asked_as),)
        return tuple(
            self.knob(reading, lane, f"_{index}", asked_as)
            if asked_as or len(set(lane)) > 1
            else numbers(lane[0], reading.field.scalar)[0]
            for index, lane in enumerate(reading.lanes)
        )

    def knob(self, reading: Reading, series: Series, suffix: str, asked_as: str) -> Knob:
        scalar, aliases = reading.field.scalar, tails(reading.field.path)
        key = series, scalar if scalar.is_float else None, asked_as and asked_as + suffix
        if key not in self.knobs:
            self.knobs[key] = Knob(self.names.claim(aliases[0] + suffix), scalar, series)
        knob = self.knobs[key]
        knob.aliases |= {knob.name, *aliases}
        knob.shapes |= reading.shapes
        return knob

    def settle(self, knob: Knob) -> None:
        if knob.aliases & set(self.choices.constants):
            self.frozen.append(knob)
            return
        names = [name for name in (knob.name, *self.choices.dynamic) if name in knob.aliases]
        given = next((self.choices.dynamic[n] for n in names if n in self.choices.dynamic), None)
        if given is None:
            fits = all(0 <= number <= MAX_DYNAMIC for number in knob.seen)
            knob.maximum = int(max(knob.seen)) if knob.shapes and fits else None
        elif knob.scalar.is_float:
            raise BadInput(f"--dynamic is for integers, and `{knob.name}` is {knob.scalar}")
        elif outside := [number for number in knob.seen if not 0 <= number <= given]:
            raise BadInput(
                f"`{knob.name}` is {outside[0]} in the recording, which is not from 0 to {given}",
                help="raise the maximum, or leave those runs out with --runs",
            )
        else:
            knob.maximum = given

    def setting(self, reading: Reading, items: tuple[int | float | Knob, ...] | None) -> Setting:
        if items is None:
            return fixed(reading)
        kept: list[int | float | Knob] = []
        for item in items:
            if isinstance(item, Knob) and item in self.frozen:
                kept += numbers(item.series[0], reading.field.scalar)
            else:
                kept.append(item)
        return Setting(reading.field, tuple(kept))


def fixed(reading: Reading) -> Setting:
    """The field as the first run had it."""
    first = b"".join(lane[0] for lane in reading.lanes)
    return Setting(reading.field, tuple(numbers(first, reading.field.scalar)), reading.used)
