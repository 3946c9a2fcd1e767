"""Runs chosen workgroups of a step on given buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import field

import numpy as np

from grammar.check.properties import has_atomic
from grammar.diagnostics import Span, UndefinedResult
from grammar.frozen import frozen
from grammar.ir import Variable
from grammar.limits import recursion_room
from grammar.types import Scalar, round_up, size_of
from lowering.launch.step import DEFAULT_SUBGROUP_SIZE, Parameter, Step
from lowering.verify.executor.arithmetic import AS_WRITTEN, STORED, Precision
from lowering.verify.executor.atomics import EXCHANGE
from lowering.verify.executor.expressions import Program
from lowering.verify.executor.faults import Fault, Faults, OutOfBounds
from lowering.verify.executor.flow import Flow
from lowering.verify.executor.machine import Machine, OutOfSteps
from lowering.verify.executor.memory import Memory, Plane, RaceWatch
from lowering.verify.executor.places import Local
from lowering.verify.executor.probe import Probe
from lowering.verify.executor.statements import Routine

STEP_BUDGET = 30e6
"""Several seconds. A step is one node of the program, run on a small batch."""
LONGEST_RUN = 10 * STEP_BUDGET
"""For the one run without which a kernel cannot be checked at all."""
BATCH_LANES = 1 << 15
CONTENDED_BATCH_LANES = 128
"""A compare-exchange loop lets one lane through each turn, so its cost is a batch's square."""
BATCH_WORKGROUP_BYTES = 1 << 24


@frozen
class Data:
    """The bytes of each buffer before a run, and the values of the open parameters.

    A buffer that is left out is zero. One that `sizes` lacks grows to whatever is touched.
    """

    buffers: Mapping[str, np.ndarray] = field(default_factory=dict)
    parameters: Mapping[str, np.ndarray] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)


@frozen
class Written:
    """What a run left in the `cells` (counted in scalars) of one type in `buffer`."""

    buffer: str
    scalar: Scalar
    cells: np.ndarray
    values: np.ndarray
    causes: np.ndarray  # 0 where the value is defined


@frozen
class Outcome:
    """`faults` reached the buffer beside them. `stalled` is the code that was not finished."""

    written: tuple[Written, ...]
    faults: tuple[tuple[str, Fault], ...]
    dropped: tuple[OutOfBounds, ...]
    steps: float
    turns: int  # of all loops together, in one batch
    stalled: Span | None
    strays: frozenset[Span]  # where an index from a buffer was out of range, even harmlessly
    divergence: UndefinedResult | None  # a barrier that only part of a workgroup reached


class Kernel:
    """A step, ready to be run many times."""

    def __init__(self, step: Step) -> None:
        self.step, self.flow = step, Flow(step)
        self.width = math.prod(step.entry.local_size)
        self.workgroups = math.prod(step.dispatch)

    def run(
        self,
        data: Data,
        workgroups: Sequence[int] | np.ndarray | None = None,
        *,
        precision: Precision = AS_WRITTEN,
        subgroup_size: int | None = None,
        races: bool = True,
        budget: float = STEP_BUDGET,
        probe: Probe | None = None,
    ) -> Outcome:
        """Run `workgroups`, numbered x first (default: all)."""
        chosen = np.arange(self.workgroups) if workgroups is None else np.asarray(workgroups)
        size = subgroup_size or self.step.subgroup_size or DEFAULT_SUBGROUP_SIZE
        faults, watch = Faults(), RaceWatch()

        def attempt(watch: RaceWatch) -> Outcome:
            machine = Machine(self.step, chosen, precision, size, budget, faults, probe)
            with np.errstate(all="ignore"), recursion_room():
                return self._execute(machine, data, watch, races)

        outcome = attempt(watch)
        if watch.hazards and watch.has_gaps:
            outcome = attempt(watch := RaceWatch(is_complete=True))
        return attempt(RaceWatch(watch.hazards)) if watch.hazards else outcome

    def _execute(self, machine: Machine, data: Data, watch: RaceWatch, races: bool) -> Outcome:
        entry = self.step.entry
        private = {each: Local() for each in entry.variables if each.space == "private"}
        memories = {
            variable: self._memory(machine, variable, data, watch)
            for variable in entry.variables
            if variable not in private
        }
        shared = [memory for memory in memories.values() if memory.variable.space == "workgroup"]
        racy = frozenset(each for each in memories if races and self._may_race(each))
        for memory in shared:
            memory.begin()
        program = Program(machine, self.flow, {**private, **memories}, racy)
        main = Routine(program, entry.function, {})
        prologue = [main.initial(each, each.initializer, local) for each, local in private.items()]
        count, stalled = self._batch_size(shared), None
        try:
            for start in range(0, len(machine.workgroups), count):
                machine.begin(machine.workgroups[start : start + count], start)
                for action in [*prologue, *(memory.begin for memory in shared)]:
                    action()
                main.run(
                    [machine.builtin_value(each.builtin) for each in entry.function.parameters]
                )
                for memory in shared:
                    memory.settle()
        except OutOfSteps as stop:
            stalled, watch.hazards = stop.span, {}
        if self.flow.entangled and len(machine.workgroups) < self.workgroups:
            stalled = stalled or entry.function.span
        buffers = [memories[variable] for variable in self.flow.buffers]
        for memory in () if stalled else buffers:
            memory.settle()
        for memory in buffers if machine.probe else ():
            memory.report_reads()
        return _outcome(machine, self.flow, buffers, stalled)

    def _may_race(self, variable: Variable) -> bool:
        """A compare-exchange loop is correct although its first load races."""
        retried = EXCHANGE in self.flow.builtins and has_atomic(variable.type)
        return variable in self.flow.written and not retried

    def _batch_size(self, shared: list[Memory]) -> int:
        lanes = CONTENDED_BATCH_LANES if EXCHANGE in self.flow.builtins else BATCH_LANES
        footprint = sum(memory.pitch for memory in shared) + 1
        return max(1, min(lanes // self.width, BATCH_WORKGROUP_BYTES // footprint))

    def _memory(self, machine: Machine, variable: Variable, data: Data, watch: RaceWatch) -> Memory:
        memory = Memory(machine, variable, watch)
        if variable in self.flow.buffers:
            contents = data.buffers.get(variable.name, np.zeros(0, np.uint8))
            size = data.sizes.get(variable.name, self.step.sizes.get(variable.name))
            memory.bind(contents, size, variable in self.flow.written)
        elif variable.space != "workgroup":
            contents = parameter_bytes(variable, self.step.parameters, data.parameters)
            memory.bind(contents, len(contents), writable=False)
        return memory


def parameter_bytes(
    variable: Variable, parameters: Sequence[Parameter], open_values: Mapping[str, np.ndarray]
) -> np.ndarray:
    """The contents of a resource that is read through parameters."""
    own = [parameter for parameter in parameters if parameter.variable is variable]
    end = max(size_of(variable.type), *(max(each.offsets) + size_of(each.scalar) for each in own))
    contents = np.zeros(round_up(end, 4), np.uint8)
    for parameter in own:
        values = open_values[parameter.name] if parameter.values is None else parameter.values
        cells = np.array(parameter.offsets) // size_of(parameter.scalar)
        contents.view(STORED[parameter.scalar])[cells] = np.ravel(values)
    return contents


def _written(name: str, scalar: Scalar, plane: Plane, marks: np.ndarray) -> Written:
    cells = marks.nonzero()[0]
    causes = np.zeros(len(cells), np.int32) if plane.causes is None else plane.causes[cells]
    return Written(name, scalar, cells, plane.data[cells].view(STORED[scalar]), causes)


def _outcome(machine: Machine, flow: Flow, buffers: list[Memory], stalled: Span | None) -> Outcome:
    written = tuple(
        _written(memory.variable.name, scalar, plane, plane.written)
        for memory in buffers
        for scalar, plane in zip(flow.results(memory.variable), memory.planes.values(), strict=True)
        if plane.written is not None
    )
    faults = tuple(
        (each.buffer, fault) for each in written for fault in machine.faults.among(each.causes)
    )
    dropped, strays = tuple(machine.dropped.values()), machine.faults.strays()
    steps, turns = machine.steps, machine.turns
    return Outcome(written, faults, dropped, steps, turns, stalled, strays, machine.divergence)
