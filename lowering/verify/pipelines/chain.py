"""Runs a pipeline's fragments one after another, on buffers of real bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from grammar.ir import Variable
from grammar.types import Scalar, round_up, size_of
from lowering.graph.arrays import byte_size
from lowering.graph.evaluate import evaluate
from lowering.launch.pipeline import Binding, Clear, Copy
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.executor.run import Kernel
from lowering.verify.pipelines.commands import Command, Dispatch
from lowering.verify.pipelines.disturbance import Disturbance
from lowering.verify.ports import NO_BYTES, cells_of, fitted, raw, tensor
from lowering.verify.tolerance import meaningful, typical_size


class Bytes:
    """Named buffers that read as zero past their end. Those given at first are never changed."""

    def __init__(self, contents: Mapping[str, np.ndarray]) -> None:
        self._contents, self._own = dict(contents), set[str]()

    def read(self, place: Binding, size: int | None = None) -> np.ndarray:
        """By default, as much of the range as exists."""
        contents = self._contents.get(place.buffer, NO_BYTES)[place.offset :][: place.size]
        return contents if size is None else fitted(contents, size)

    def write(self, place: Binding, contents: np.ndarray) -> None:
        name, end = place.buffer, place.offset + len(contents)
        before = self._contents.get(name, NO_BYTES)
        if not place.offset and end >= len(before):  # taken as it is, until a part is written
            self._contents[name] = contents
            self._own.discard(name)
            return
        if name not in self._own or end > len(before):
            self._contents[name] = np.zeros(max(end, len(before)), np.uint8)
            self._contents[name][: len(before)] = before
            self._own.add(name)
        self._contents[name][place.offset : end] = contents


class Chain:
    """One run. With a `jitter`, each op's roundings are disturbed.

    The floats that a step takes and gives are then also moved by up to half its `roundings`. Hard
    data is run without those, which would hide what it is there to show.

    `widths` has, for each byte that a step wrote, the size of the float it belongs to, or 0.
    """

    def __init__(
        self,
        kernels: Mapping[Dispatch, Kernel],
        contents: Mapping[str, np.ndarray],
        jitter: int = 0,
        roundings: Mapping[Dispatch, float] | None = None,
    ) -> None:
        self.buffers, self.widths = Bytes(contents), Bytes({})
        self._kernels, self._evaluate = (
            kernels,
            Disturbance(jitter).evaluate if jitter else evaluate,
        )
        self._jitter, self._roundings = jitter, roundings or {}
        self._rng = np.random.default_rng(abs(jitter))

    def run(self, commands: Sequence[Command]) -> Chain:
        for command in commands:
            if isinstance(command, Dispatch):
                self.store(command, self.evaluate(command))
            else:
                self.move(command)
        return self

    def move(self, command: Copy | Clear) -> None:
        if isinstance(command, Copy):
            size = command.source.size or len(self.buffers.read(command.source))
            for store in self.buffers, self.widths:
                store.write(command.target, store.read(command.source, size).copy())
        elif size := len(self.buffers.read(command.target)):
            self.buffers.write(command.target, np.zeros(size, np.uint8))

    def evaluate(self, dispatch: Dispatch) -> dict[str, np.ndarray]:
        """The bytes of each output of the step's graph."""
        fields, feeds = dispatch.fields, {}
        for name, port in dispatch.graph.inputs.items():
            if name in fields:
                contents = self.buffers.read(Binding(name))
            else:
                contents = self.buffers.read(dispatch.binding(name), byte_size(port))
                contents = self._disturbed(dispatch, _variable(dispatch, name), contents)
            feeds[name] = tensor(contents, port.shape, port.dtype)
        results = self._evaluate(dispatch.graph, feeds)
        return {name: raw(value).copy() for name, value in results.items()}

    def store(self, dispatch: Dispatch, results: Mapping[str, np.ndarray]) -> None:
        for name, contents in results.items():
            variable, place = _variable(dispatch, name), dispatch.binding(name)
            self.buffers.write(place, self._disturbed(dispatch, variable, contents))
            floats = tuple(self._floats(dispatch, variable))
            self.widths.write(place, _widths(variable, floats, len(contents)))

    def has_lost(self, dispatch: Dispatch) -> bool:
        """Is the step given a NaN, or an overflow, that an earlier step left?"""
        for name, port in dispatch.graph.inputs.items():
            if port.dtype in ("float32", "float16") and name not in dispatch.fields:
                place, size = dispatch.binding(name), byte_size(port)
                values = tensor(self.buffers.read(place, size), (port.size,), port.dtype)
                is_result = self.widths.read(place, size)[:: values.itemsize] != 0
                if (is_result & ~meaningful(values)).any():
                    return True
        return False

    def _floats(self, dispatch: Dispatch, variable: Variable) -> list[Scalar]:
        return [each for each in self._kernels[dispatch].flow.results(variable) if each.is_float]

    def _disturbed(
        self, dispatch: Dispatch, variable: Variable, contents: np.ndarray
    ) -> np.ndarray:
        if dispatch not in self._roundings:
            return contents
        moved = fitted(contents, round_up(len(contents), 4)).copy()
        for scalar in self._floats(dispatch, variable):
            view, cells = moved.view(STORED[scalar]), cells_of(variable.type, scalar, len(contents))
            values = view[cells].astype(np.float64)
            share = self._rng.uniform(-1, 1, len(values)) * np.sign(self._jitter)
            reach = (
                self._roundings[dispatch] / 2 * (abs(values) + typical_size(values) * (values != 0))
            )
            reach += np.finfo(view.dtype).eps * abs(values)
            with np.errstate(all="ignore"):
                view[cells] = np.where(np.isfinite(values), values + share * reach, values)
        return moved[: len(contents)]


def _variable(dispatch: Dispatch, name: str) -> Variable:
    return next(each for each in dispatch.step.entry.variables if each.name == name)


@lru_cache(maxsize=8)
def _widths(variable: Variable, floats: tuple[Scalar, ...], size: int) -> np.ndarray:
    """For each of `size` bytes, the size of the float that it is part of, or 0."""
    widths = np.zeros(round_up(size, 4), np.uint8)
    for scalar in floats:
        width = size_of(scalar)
        widths.reshape(-1, width)[cells_of(variable.type, scalar, size)] = width
    return widths[:size]
