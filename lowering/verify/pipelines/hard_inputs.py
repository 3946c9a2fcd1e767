"""Hard inputs for a pipeline: what each step that reads an input would be tried on by itself.

An input also takes on the landmarks of the steps that its results reach, so a mask that one step
adds is known as a mask because a later step takes a softmax.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from grammar.frozen import frozen
from lowering.launch.pipeline import Binding, Copy
from lowering.verify.drawing import poison
from lowering.verify.drawing.domain import Setting
from lowering.verify.drawing.edge_cases import Edges, interleaved
from lowering.verify.drawing.input_uses import Landmarks, Marks, find_landmarks, passed_on
from lowering.verify.drawing.magnitudes import magnitudes
from lowering.verify.drawing.random_inputs import Domain
from lowering.verify.executor.flow import Role
from lowering.verify.executor.run import Data, Kernel
from lowering.verify.pipelines.chain import Bytes
from lowering.verify.pipelines.commands import Command, Dispatch
from lowering.verify.trial import Hard, Trial, Variation

TRACING_STEPS = 3e6
"""What may be spent on all the steps together, to learn which bytes none of them reads."""


@frozen
class Inputs:
    """The bytes of each buffer before a run."""

    contents: Mapping[str, np.ndarray]
    what: str = ""
    hard: Hard | None = None


class HardInputs:
    """Variations on the `plain` inputs, for which the steps had these `trials`."""

    def __init__(
        self,
        commands: Sequence[Command],
        kernels: Mapping[Dispatch, Kernel],
        places: Mapping[Dispatch, Mapping[str, Binding]],
        plain: Inputs,
        trials: Mapping[Dispatch, Trial],
    ) -> None:
        self._commands, self._kernels, self._places = commands, kernels, places
        self._plain, self._trials = plain, trials

    def variations(self, is_coarse: bool) -> Iterator[Inputs]:
        yield from self._poisoned()
        if any(map(self._may_not_end, self._kernels)):
            return
        marks = self._landmarks()
        edges, sizes = [], defaultdict(list)
        for dispatch, trial in self._trials.items():
            if drawn := {n: len(trial.data.buffers[n]) for n in self._places.get(dispatch, ())}:
                setting = Setting(trial.kernel, Data(), drawn)
                shapes = {name: port.shape for name, port in dispatch.graph.inputs.items()}
                own = Edges(setting, Domain(), trial.data, shapes, marks[dispatch]).of_values()
                edges.append([[(dispatch, variation)] for variation in own])
                for variation in magnitudes(setting, trial, marks[dispatch], is_coarse):
                    sizes[variation.what].append((dispatch, variation))
        yield from map(self._with, interleaved(interleaved(*edges), sizes.values()))

    def _may_not_end(self, dispatch: Dispatch) -> bool:
        """Nothing stops a step's graph, and a loop that waits for floats to settle may spin."""
        roles = self._kernels[dispatch].flow.roles
        waits = any(source[1].is_float and Role.LOOP_BOUND in roles[source] for source in roles)
        return waits and any(op.kind == "WHILE" for op in dispatch.graph.ops)

    def _with(self, changes: Sequence[tuple[Dispatch, Variation]]) -> Inputs:
        contents = Bytes(self._plain.contents)
        for dispatch, variation in changes:
            before = self._trials[dispatch].data.buffers
            for name, place in self._places[dispatch].items():
                after = variation.data.buffers[name]
                if after is not before[name] and self._is_intact(before[name], place):
                    contents.write(place, after[: place.size])
        buffers = {name: contents.read(Binding(name)) for name in self._plain.contents}
        return Inputs(buffers, changes[0][1].what, changes[0][1].hard)

    def _is_intact(self, seen: np.ndarray, place: Binding) -> bool:
        """Did the step see the input itself, and not what an earlier step wrote over it?"""
        return np.array_equal(seen[: place.size], Bytes(self._plain.contents).read(place))

    def _landmarks(self) -> dict[Dispatch, Marks]:
        own = {kernel: find_landmarks(kernel) for kernel in set(self._kernels.values())}
        sources = cache(lambda kernel, written: list(passed_on(kernel, written)))
        found: dict[Dispatch, Marks] = {}
        later: dict[tuple[str, int], list[Landmarks]] = defaultdict(list)
        for command in reversed(self._commands):
            if isinstance(command, Copy):
                later[_start(command.source)] += later.pop(_start(command.target), [])
            elif isinstance(command, Dispatch):
                kernel = self._kernels[command]
                marks = found[command] = defaultdict(Landmarks)
                marks.update({source: replace(each) for source, each in own[kernel].items()})
                for written in kernel.flow.written.intersection(kernel.flow.buffers):
                    if uses := later.pop(_start(command.binding(written.name)), None):
                        for source, is_unchanged in sources(kernel, written):
                            for use in uses:
                                marks[source].adopt(use, is_unchanged)
                for (name, _), each in marks.items():
                    later[_start(command.binding(name))].append(each)
        return found

    def _poisoned(self) -> Iterator[Inputs]:
        """An input is poisoned only where all the steps that read it were traced, whole."""
        if any(kernel.step.assume_finite for kernel in self._kernels.values()):
            return
        readers = {p.buffer for places in self._places.values() for p in places.values()}
        copied = {each.source.buffer for each in self._commands if isinstance(each, Copy)}
        idle = {name: np.ones(len(self._plain.contents[name]), bool) for name in readers}
        left = TRACING_STEPS
        for dispatch, places in self._places.items():
            trial, unread = self._trials.get(dispatch), {}
            if trial and poison.unread(trial, places) and (whole := trial.completed(left)):
                left -= whole.outcome.steps
                unread = poison.unread(whole, places)
            for name, place in places.items():
                part = idle[place.buffer][place.offset :][: place.size]
                part &= unread[name][: len(part)] if name in unread else False
        changes = {
            name: poison.with_poison(self._plain.contents[name], marks)
            for name, marks in idle.items()
            if marks.any() and name not in copied
        }
        if changes:
            yield Inputs({**self._plain.contents, **changes}, poison.WHAT, Hard.EDGE)


def _start(binding: Binding) -> tuple[str, int]:
    return binding.buffer, binding.offset
