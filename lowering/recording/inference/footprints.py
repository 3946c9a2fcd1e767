"""Asks the lifter which bytes of its bindings a dispatch reads and writes.

A binding tells little: its buffer may come from a pool, and be twice the size of the tensor. Nor
does the text: a softmax that stores exponentials and then scales them loads its own output, as an
accumulator does, but does not need what was there before.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

from grammar.diagnostics import CompileError
from grammar.frozen import frozen
from grammar.specialize import specialize
from lowering.formula.contexts import loads_in
from lowering.formula.core.arrays import Input, Output, Unwritten
from lowering.formula.core.linear import linear, volume
from lowering.formula.core.ranges import Facts
from lowering.formula.formulas import Formulas
from lowering.launch.parameters import override_values, with_value
from lowering.launch.step import Step
from lowering.lift import lift
from lowering.recording.inference.readings import readings_of
from lowering.recording.inference.runs import signature
from lowering.recording.inference.uniforms import Knob, Setting, fixed
from lowering.recording.traces.replay import Launch


@frozen
class Footprint:
    """Byte ranges, by variable.

    Every byte of a `filled` range is stored. A `picked` variable is read where data says. Each
    element of a variable in `mirrors` is made from the same element of the variables listed.
    `pitches` are the steps by which the loads of a variable move.
    """

    reads: Mapping[str, tuple[int, int]]
    writes: Mapping[str, tuple[int, int]]
    filled: frozenset[str]
    picked: frozenset[str]
    mirrors: Mapping[str, frozenset[str]]
    pitches: Mapping[str, frozenset[int]]


class Footprints:
    def __init__(self) -> None:
        self.known: dict[Hashable, Footprint | None] = {}

    def of(self, launch: Launch, settings: Sequence[Setting]) -> Footprint | None:
        """None if the dispatch cannot be lifted."""
        key = signature(launch), tuple(setting.items for setting in settings)
        if key not in self.known:
            formulas = lifted(launch, settings)
            self.known[key] = footprint_of(formulas) if formulas else None
        return self.known[key]

    def as_launched(self, launch: Launch) -> Footprint | None:
        """With each uniform as this one launch has it."""
        return self.of(launch, [*map(fixed, readings_of([launch]))])


def lifted(launch: Launch, settings: Sequence[Setting]) -> Formulas | None:
    if launch.workgroups is None or 0 in launch.workgroups:
        return None
    knobs = [knob for setting in settings for knob in setting.knobs]
    dynamic = {knob.name: knob.maximum for knob in knobs if knob.maximum is not None}
    try:
        parameters = [
            parameter
            for setting in settings
            for parameter in with_value(
                setting.field,
                tuple(item.name if isinstance(item, Knob) else item for item in setting.items),
                dynamic,
            )
        ]
        overrides = override_values(launch.overrides, launch.kernel.module.overrides)
        entry = specialize(launch.kernel.entry, overrides)
        sizes = {use.variable.name: use.range.size for use in launch.uses}
        return lift(Step(entry, launch.workgroups, tuple(parameters), sizes))
    except CompileError:
        return None


def footprint_of(formulas: Formulas) -> Footprint:
    filled, picked, mirrors = set(formulas.writes), set(), {}
    pitches: dict[str, frozenset[int]] = {}
    for output in formulas.outputs:
        same, other = set[str](), set[str]()
        for load, _ in loads_in([(output.value, Facts())]):
            array, address = load.cell.array, load.args[0]
            if isinstance(array, Unwritten):
                filled.discard(array.buffer.name)
            elif isinstance(array, Input):
                is_same = linear(address) == (0, dict(strides_of(output))) and not output.start
                (same if is_same else other).add(array.name)
                steps = {abs(bits) // 8 for bits in linear(address)[1].values()} - {0}
                pitches[array.name] = pitches.get(array.name, frozenset()) | steps
                if address.is_data:
                    picked.add(array.name)
        mirrors[output.buffer.name] = frozenset(same if same.isdisjoint(other) else ())
    ranges = formulas.read_ranges, formulas.write_ranges
    return Footprint(*ranges, frozenset(filled), frozenset(picked), mirrors, pitches)


def strides_of(output: Output) -> Iterator[tuple[object, int]]:
    """The bits from one element to the next, along each axis."""
    for place, axis in enumerate(output.axes, 1):
        if volume([axis]) > 1:
            yield axis, output.width * volume(output.axes[place:])
