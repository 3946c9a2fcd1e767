"""Uniform bytes as named params. A field that changes from run to run becomes a model input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from grammar.types import Scalar
from lowering.launch.parameters import holds_parameters, tails
from lowering.launch.step import Parameter
from lowering.recording.inference.choices import Choices, Names, plain
from lowering.recording.inference.readings import (
    Origins,
    Reading,
    Series,
    numbers,
    picked_rooms,
    readings_of,
)
from lowering.recording.traces.replay import Launch

MAX_DYNAMIC = 2**31 - 1


@dataclass(eq=False, slots=True)
class Knob:
    """A model input that stands for uniform fields. With a `maximum` it is a dynamic value.

    One that never changed but picks a part of an input has the `room` that this input leaves it.
    """

    name: str
    scalar: Scalar
    series: Series
    aliases: set[str] = field(default_factory=set)
    shapes: bool = False
    maximum: int | None = None
    room: int | None = None
    origins: Origins = ()

    @property
    def seen(self) -> list[int | float]:
        return [number for data in self.series for number in numbers(data, self.scalar)]


@frozen
class Setting:
    """One field of one step. An item is a number or a knob; one knob may fill the whole field."""

    field: Parameter
    items: tuple[int | float | Knob, ...]
    is_used: bool = True

    @property
    def knobs(self) -> list[Knob]:
        return [item for item in self.items if isinstance(item, Knob)]


class Uniforms:
    """The settings of all steps. Fields that change alike in every run share one knob."""

    def __init__(
        self, steps: Mapping[int, Sequence[Launch]], choices: Choices, names: Names
    ) -> None:
        self.choices = choices
        self.names = names
        self.knobs: dict[tuple[object, ...], Knob] = {}
        self.frozen: list[Knob] = []
        readings = {
            number: list(readings_of(runs, choices.constants)) for number, runs in steps.items()
        }
        every = [reading for step in readings.values() for reading in step]
        self.known = {tail for reading in every for tail in tails(reading.field.path)}
        self.known |= {
            plain(use.range.buffer.label)
            for number, runs in steps.items()
            for use in runs[0].uses
            if not holds_parameters(use.variable)
            and any(reading.field.variable is use.variable for reading in readings[number])
        }
        self.rooms: dict[Origins, int] = {}
        for number, runs in steps.items():
            for origins, room in picked_rooms(runs, readings[number]):
                self.rooms[origins] = min(room, self.rooms.get(origins, room))
        opened = {id(r): self.opened(r, "") for r in every if r.changes}
        changing = {alias for knob in self.knobs.values() for alias in knob.aliases}
        asked = {*choices.inputs, *choices.dynamic} - changing
        for reading in every:
            name = next((tail for tail in tails(reading.field.path) if tail in asked), None)
            if name and reading.used and not reading.changes:
                opened[id(reading)] = self.opened(reading, name)
            elif not reading.changes and self.is_offered(reading):
                opened[id(reading)] = self.opened(reading, "")
        for knob in self.knobs.values():
            self.known |= knob.aliases
            self.settle(knob)
        self.settings = {
            number: [self.setting(reading, opened.get(id(reading))) for reading in step]
            for number, step in readings.items()
        }

    def is_offered(self, reading: Reading) -> bool:
        """Whether a field that never changed is an input: it picks, or is data in storage."""
        is_data = reading.field.variable.space == "storage" and not reading.shapes
        return reading.is_sent_again and (
            is_data or not self.rooms.keys().isdisjoint(reading.origins)
        )

    def opened(self, reading: Reading, asked_as: str) -> tuple[int | float | Knob, ...]:
        """Lanes that shape the kernel open one by one, so that the others stay known."""
        if not reading.shapes or len(reading.lanes) == 1:
            series = tuple(map(b"".join, zip(*reading.lanes, strict=True)))
            return (self.knob(reading, series, reading.origins[0], "", asked_as),)
        return tuple(
            self.knob(reading, lane, origins, f"_{index}", asked_as)
            if asked_as or len(set(lane)) > 1 or origins in self.rooms
            else numbers(lane[0], reading.field.scalar)[0]
            for index, (lane, origins) in enumerate(
                zip(reading.lanes, reading.origins, strict=True)
            )
        )

    def knob(
        self, reading: Reading, series: Series, origins: Origins, suffix: str, asked_as: str
    ) -> Knob:
        scalar, aliases = reading.field.scalar, tails(reading.field.path)
        # Two fields that never changed are not shown to be one by having the same value.
        identity = asked_as + suffix if asked_as else len(set(series)) == 1 and origins
        key = series, scalar if scalar.is_float else None, identity
        if key not in self.knobs:
            name = self.names.claim(aliases[0] + suffix)
            self.knobs[key] = Knob(
                name, scalar, series, room=self.rooms.get(origins), origins=origins
            )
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
            knob.maximum = int(max(*knob.seen, knob.room or 0)) if knob.shapes and fits else None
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
