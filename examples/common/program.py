"""A WebGPU program as plain data, so that nxpu and wgpu are given the very same dispatches."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import nxpu

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Dispatch:
    """`params` are the fields of the uniform at binding 0, and `bind` the rest, both in order."""

    kernel: Path
    entry: str
    workgroups: tuple[int, ...]
    params: dict[str, int | float]
    bind: dict[str, str]


@dataclass
class Program:
    """`shapes` has every buffer that is not a weight. The last one written is the output."""

    weights: Arrays
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dispatches: list[Dispatch] = field(default_factory=list)

    @property
    def output(self) -> str:
        return self.dispatches[-1].bind["y"]

    def add(
        self,
        kernel: Path,
        workgroups: tuple[int, ...],
        params: dict[str, int | float],
        reads: dict[str, str],
        result: str,
        shape: tuple[int, ...],
        entry: str = "main",
    ) -> str:
        """Appends a dispatch whose last binding, `y`, is the new buffer `result`."""
        self.shapes[result] = shape
        self.dispatches.append(Dispatch(kernel, entry, workgroups, params, {**reads, "y": result}))
        return result

    def bound_weights(self) -> Arrays:
        bound = {name for dispatch in self.dispatches for name in dispatch.bind.values()}
        return {name: values for name, values in self.weights.items() if name in bound}

    def boundary(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the inputs and of the output."""
        inner = {dispatch.bind["y"] for dispatch in self.dispatches} - {self.output}
        return {name: shape for name, shape in self.shapes.items() if name not in inner}

    def compile(self, **options: Any) -> nxpu.Result:
        pipeline = nxpu.Pipeline(outputs=[self.output])
        for step in self.dispatches:
            pipeline.dispatch(
                step.kernel, step.workgroups, entry=step.entry, params=step.params, bind=step.bind
            )
        weights = self.bound_weights()
        return nxpu.compile(pipeline, weights=weights, shapes=self.boundary(), **options)


def groups(count: int, size: int) -> int:
    """The number of workgroups of `size` that cover `count` items."""
    return -(-count // size)
