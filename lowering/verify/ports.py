"""Turns the bytes of buffers into a model's tensors, and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from grammar.diagnostics import BadInput
from grammar.ir import Variable
from grammar.types import (
    Array,
    Scalar,
    Struct,
    Type,
    round_up,
    scalar_types,
    scalars_of,
    size_of,
    stride_of,
)
from lowering.launch.step import Parameter
from lowering.runtimes.interpreter import Loaded
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.results import Options

NO_BYTES = np.zeros(0, np.uint8)


def cells_of(type_: Type, scalar: Scalar, size: int) -> np.ndarray | slice:
    """Where the `scalar`s are in `size` bytes of `type_`, counted in scalars of that type."""
    if len(scalar_types(type_)) == 1:
        return slice(size // size_of(scalar))
    cells = np.concatenate([*_offsets(type_, scalar, 0, size)]) // size_of(scalar)
    return cells[cells < size // size_of(scalar)]


def _offsets(type_: Type, scalar: Scalar, start: int, end: int) -> Iterator[np.ndarray]:
    if isinstance(type_, Struct):
        for member in type_.members:
            yield from _offsets(member.type, scalar, start + member.offset, end)
    elif isinstance(type_, Array):
        stride = stride_of(type_)
        starts = np.arange(start, min(end, start + (type_.count or end) * stride), stride)
        yield np.add.outer(
            starts, np.concatenate([*_offsets(type_.element, scalar, 0, end)])
        ).ravel()
    else:
        yield np.array([at for at, kind in scalars_of(type_, start) if kind == scalar], np.intp)


def raw(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def fitted(contents: np.ndarray, size: int) -> np.ndarray:
    """The first `size` bytes, with zeros for any that are missing."""
    if len(contents) >= size:
        return contents[:size]
    return np.concatenate([contents, np.zeros(size - len(contents), np.uint8)])


def scalars_at(contents: np.ndarray, dtype: np.dtype, cells: np.ndarray) -> np.ndarray:
    """The scalars at `cells` of some bytes, and zero past their end."""
    itemsize = np.dtype(dtype).itemsize
    view = fitted(contents, round_up(len(contents), itemsize)).view(dtype)
    values, inside = np.zeros(len(cells), dtype), cells < len(view)
    values[inside] = view[cells[inside]]
    return values


def tensor(contents: np.ndarray, shape: tuple[int, ...], dtype: np.dtype | str) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.require(fitted(contents, size).view(dtype), requirements="A").reshape(shape)


def single_scalars(
    buffers: Iterable[Variable], parameters: Iterable[Parameter]
) -> dict[str, Scalar]:
    """The scalar type of each open parameter, and of each buffer that has only one."""
    kinds = {variable.name: scalar_types(variable.type) for variable in buffers}
    scalars = {name: found[0] for name, found in kinds.items() if len(found) == 1}
    return scalars | {each.name: each.scalar for each in parameters if each.values is None}


class Ports:
    """A loaded model as a function of buffers. `scalars` has the type of those with just one."""

    def __init__(self, session: Loaded, options: Options, scalars: Mapping[str, Scalar]) -> None:
        self._session, self._options, self._scalars = session, options, scalars
        signature = session.signature(options.signature)
        self.outputs = signature.outputs
        self.inputs = {
            name: replace(port, shape=options.shapes.get(name, port.shape))
            for name, port in signature.inputs.items()
        }
        for name, port in [*self.inputs.items(), *self.outputs.items()]:
            if port.scale and name in scalars and scalars[name].is_float:
                raise BadInput(
                    f"the model's `{name}` is quantized, so it cannot equal the kernel's floats",
                    help="verify the float model; a compile with --precision reports the loss",
                )

    def stored(self, name: str) -> np.dtype:
        return self._stored_as(name, np.dtype(self.inputs[name].dtype))

    def _stored_as(self, name: str, dtype: np.dtype) -> np.dtype:
        """A model may have its floats in another width than the buffer has them."""
        scalar = self._scalars.get(name)
        return (
            np.dtype(STORED[scalar]) if scalar and scalar.is_float and dtype.kind == "f" else dtype
        )

    def size(self, name: str) -> int:
        """The bytes of buffer `name` that the model takes."""
        port = self.inputs[name]
        return math.prod(port.shape) * self.stored(name).itemsize

    def given(self) -> dict[str, np.ndarray]:
        """The user's arrays, as bytes."""
        return {name: self._contents(name, values) for name, values in self._options.given.items()}

    def _contents(self, name: str, values: np.ndarray) -> np.ndarray:
        if name not in self.inputs:
            known = ", ".join(f"`{each}`" for each in self.inputs) or "none"
            raise BadInput(f"the model has no input `{name}`", help=f"its inputs are: {known}")
        port, scalar = self.inputs[name], self._scalars.get(name)
        stored = self.stored(name)
        if values.size == math.prod(port.shape) and (
            stored.kind == "f" or values.dtype.kind != "f"
        ):
            values = values.astype(stored)
            if name in self._options.channels_last and values.shape == port.shape:
                values = values.transpose(0, 3, 1, 2)
        elif scalar is None or scalar.is_float or values.dtype.kind == "f":
            raise self._misfit(name, values)
        elif values.size * size_of(scalar) == self.size(name):
            values = values.astype(STORED[scalar])
        if values.nbytes != self.size(name):
            raise self._misfit(name, values)
        return raw(values)

    def _misfit(self, name: str, values: np.ndarray) -> BadInput:
        port = self.inputs[name]
        return BadInput(
            f"`{name}` is given as {values.dtype}{list(values.shape)}, "
            f"but the model takes {port.dtype}{list(port.shape)}"
        )

    def feeds(self, contents: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        feeds = {}
        for name, port in self.inputs.items():
            stored = self.stored(name)
            if name in self._options.channels_last:
                batch, height, width, channels = port.shape
                values = tensor(contents[name], (batch, channels, height, width), stored)
                values = values.transpose(0, 2, 3, 1)
            else:
                values = tensor(contents[name], port.shape, stored)
            feeds[name] = values.astype(port.dtype, copy=False)
        return feeds

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The bytes of each output."""
        contents = {}
        for name, values in self._session.run(feeds, self._options.signature).items():
            if name in self._options.channels_last:
                values = values.transpose(0, 3, 1, 2)
            with np.errstate(over="ignore"):
                contents[name] = raw(values.astype(self._stored_as(name, values.dtype), copy=False))
        return contents
