"""Runs a pipeline's fragments one after another, on buffers of real bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from grammar.ir import Variable
from grammar.types import F16, F32, Scalar, size_of
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Tensor
from lowering.verify.commands import Clear, Command, Copy, Dispatch, Range
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.executor.values import scalar_types
from lowering.verify.inputs import cells_of
from lowering.verify.ports import fitted, raw, tensor
from lowering.verify.tolerance import typical_size

_EMPTY = np.zeros(0, np.uint8)
Observer = Callable[[Dispatch, "Chain", Mapping[str, np.ndarray]], None]
"""Sees a dispatch, the buffers before it, and the bytes that its fragment gives."""


def byte_size(of: Tensor) -> int:
    return of.size * np.dtype(of.dtype).itemsize


def open_parameters(dispatch: Dispatch) -> set[str]:
    return {each.name for each in dispatch.step.parameters if each.values is None}


class Bytes:
    """Named buffers that read as zero past their end. Those given at first are never changed."""

    def __init__(self, contents: Mapping[str, np.ndarray]) -> None:
        self._contents, self._own = dict(contents), set[str]()

    def read(self, place: Range, size: int | None = None) -> np.ndarray:
        """By default, as much of the range as exists."""
        contents = self._contents.get(place.buffer, _EMPTY)[place.offset :][: place.size]
        return contents if size is None else fitted(contents, size)

    def write(self, place: Range, contents: np.ndarray) -> None:
        name, end = place.buffer, place.offset + len(contents)
        before = self._contents.get(name, _EMPTY)
        if name not in self._own or end > len(before):
            self._contents[name] = np.zeros(max(end, len(before)), np.uint8)
            self._contents[name][: len(before)] = before
            self._own.add(name)
        self._contents[name][place.offset : end] = contents


class Chain:
    """One run. With a `jitter`, each step's floats are moved as if by rounding of size `noise`.

    `widths` has, for each byte that a step wrote, the size of the float it belongs to, or 0.
    """

    def __init__(
        self,
        contents: Mapping[str, np.ndarray],
        jitter: int = 0,
        noise: Callable[[Dispatch], float] = lambda _: 0.0,
    ) -> None:
        self.buffers, self.widths = Bytes(contents), Bytes({})
        self._jitter, self._noise = jitter, noise
        self._rng = np.random.default_rng(abs(jitter))

    def run(self, commands: Sequence[Command], observe: Observer | None = None) -> Chain:
        for command in commands:
            match command:
                case Dispatch():
                    self._dispatch(command, observe)
                case Copy(source, target):
                    size = source.size or len(self.buffers.read(source))
                    for store in self.buffers, self.widths:
                        store.write(target, store.read(source, size).copy())
                case Clear(target):
                    if size := len(self.buffers.read(target)):
                        self.buffers.write(target, np.zeros(size, np.uint8))
        return self

    def argument(self, dispatch: Dispatch, parameter: str) -> np.ndarray:
        return self.buffers.read(Range(dispatch.arguments.get(parameter, parameter)))

    def _dispatch(self, dispatch: Dispatch, observe: Observer | None) -> None:
        variables = {variable.name: variable for variable in dispatch.step.entry.variables}
        fields, feeds = open_parameters(dispatch), {}
        for name, port in dispatch.graph.inputs.items():
            if name in fields:
                contents = self.argument(dispatch, name)
            else:
                contents = self.buffers.read(dispatch.binding(name), byte_size(port))
                contents = self._disturbed(dispatch, variables[name], contents)
            feeds[name] = tensor(contents, port.shape, port.dtype)
        results = {
            name: raw(values).copy() for name, values in evaluate(dispatch.graph, feeds).items()
        }
        if observe is not None:
            observe(dispatch, self, results)
        for name, contents in results.items():
            variable, place = variables[name], dispatch.binding(name)
            self.buffers.write(place, self._disturbed(dispatch, variable, contents))
            self.widths.write(place, _float_widths(variable, len(contents)))

    def _disturbed(
        self, dispatch: Dispatch, variable: Variable, contents: np.ndarray
    ) -> np.ndarray:
        if not self._jitter:
            return contents
        moved = fitted(contents, len(contents) + -len(contents) % 4).copy()
        for scalar in _floats(variable):
            view, cells = moved.view(STORED[scalar]), cells_of(variable.type, scalar, len(contents))
            values = view[cells].astype(np.float64)
            share = self._rng.uniform(-1, 1, len(values)) * np.sign(self._jitter)
            reach = self._noise(dispatch) * (abs(values) + typical_size(values) * (values != 0))
            reach += np.finfo(view.dtype).eps * abs(values)
            with np.errstate(all="ignore"):
                view[cells] = np.where(np.isfinite(values), values + share * reach, values)
        return moved[: len(contents)]


def _floats(variable: Variable) -> list[Scalar]:
    return [scalar for scalar in (F32, F16) if scalar in scalar_types(variable.type)]


def _float_widths(variable: Variable, size: int) -> np.ndarray:
    widths = np.zeros(size + -size % 4, np.uint8)
    for scalar in _floats(variable):
        width = size_of(scalar)
        widths.view(f"u{width}")[cells_of(variable.type, scalar, size)] = int.from_bytes(
            [width] * width
        )
    return widths[:size]
