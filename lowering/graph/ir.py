"""A model as a flat list of TFLite's built-in operations. Tensors and ops compare by identity."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from grammar.diagnostics import Span

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), with one pair, or one for each index along `axis`."""

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """`dtype` is NumPy's name for it, or `int4`, whose `data` holds one value in each int8.

    A constant has `data`. `signature` is the shape with -1 on each axis that may be resized.
    """

    shape: Shape
    dtype: str
    data: np.ndarray | None = None
    quantization: Quantization | None = None
    name: str = ""
    signature: Shape | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """A built-in by its schema name, with its operands in the schema's order (None if left out).

    `options` has the schema's field names in snake case, and enums by name ("SAME", "RELU").
    WHILE has the options `cond` and `body`, each a `Graph`. `spans` are the WGSL that the op came
    from, the most telling first, and `steps` the positions of those dispatches.
    """

    kind: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()
    steps: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """`ops` run in order. The keys of `inputs` and `outputs` are the signature's."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    ops: tuple[Op, ...]
