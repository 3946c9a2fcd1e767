"""What must be known of an operation: its shapes, values, schema options and versions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from functools import lru_cache
from typing import Any

import numpy as np

from grammar.diagnostics import CompilerBug
from grammar.frozen import frozen
from lowering.graph.ir import ACTIVATION, Op, Shape, Tensor
from lowering.graph.traits import Trait

Result = tuple[Shape, str]
Condition = Callable[[Op], bool]

FLOAT = frozenset({"float32"})
INT32 = frozenset({"int32"})
INTEGERS = frozenset({"int32", "int64"})
BOOL = frozenset({"bool"})
HALF = frozenset({"float16"})
UINT32 = frozenset({"uint32"})
INT8 = frozenset({"int8", "uint8"})
INT16 = frozenset({"int16"})
QUANTIZED = INT8 | INT16
REAL = FLOAT | QUANTIZED
NUMBERS = FLOAT | INTEGERS | QUANTIZED
ANY = NUMBERS | BOOL | HALF | UINT32

# The version from which an op takes a type, for the patterns that many ops share.
Versions = Mapping[str | Condition, int]
INT8_2: Versions = {"int8": 2}
INT8_2_INT16_3: Versions = {"int8": 2, "int16": 3}
QUANTIZED_2: Versions = {"int8": 2, "int16": 2}

NO_ACTIVATION = {ACTIVATION: "NONE"}
# The interval that each activation clamps to. All but the last can be fused.
CLAMPS = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0.0, np.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
FUSIBLE = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")


class InvalidGraph(CompilerBug):
    """An op that the interpreter would refuse, or would run wrongly."""


@frozen
class Call:
    """An op before it has outputs. `dtype` is the result's, where the operands do not say."""

    inputs: tuple[Tensor | None, ...]
    options: Mapping[str, Any]
    dtype: str | None = None

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise InvalidGraph(f"operand {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def integers(self, position: int) -> list[int]:
        """The elements of an operand that sets the result's shape."""
        data = self[position].data
        if data is None or data.dtype.kind != "i":
            raise InvalidGraph(f"operand {position} must be an integer constant")
        return data.ravel().tolist()

    def target(self) -> str:
        if self.dtype is None:
            raise InvalidGraph("the result's dtype must be given")
        return self.dtype


@frozen
class Operation:
    """One row of the table of operations.

    `infer` gives each output's shape and dtype. `reference(op, *arrays)` gives its values, on real
    numbers if it is quantized. `dtypes` and `max_rank` are what the interpreter takes, with and
    without XNNPACK, for the operand at `data`. `table` names the schema's options table, and
    `defaults` has every option. An op's version is the highest in `versions` whose key, a dtype
    of that operand or a condition, applies. An op that `moves` elements does no arithmetic on
    them. `derived` gives options that only restate what the operands say.

    Two fields let an op commute with a transpose. `axis` is the operand that names the axes along
    which it works. `per_axis` has the operands with an entry for each axis, and for each the entry
    that does nothing, where None stands for the whole extent.
    """

    kind: str
    arity: int | range
    infer: Callable[[Call], list[Result]]
    reference: Callable[..., Any]
    dtypes: frozenset[str]
    table: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    versions: Versions = field(default_factory=dict)
    max_rank: int = 8
    data: int = 0
    moves: bool = False
    derived: Callable[[Op], Mapping[str, Any]] | None = None
    traits: Trait = Trait.NONE
    axis: int | None = None
    per_axis: Mapping[int, Any] = field(default_factory=dict)

    def version(self, op: Op) -> int:
        dtype = op.operands[self.data].dtype
        applying = (
            version
            for key, version in self.versions.items()
            if (key == dtype if isinstance(key, str) else key(op))
        )
        return max(applying, default=1)


def always(_: Op) -> bool:
    return True


def rank_above(rank: int) -> Condition:
    return lambda op: op.operands[0].rank > rank


def has_option(name: str) -> Condition:
    return lambda op: op.options.get(name) not in (None, False, "NONE")


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidGraph(message)


@lru_cache(1024)
def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidGraph(f"shapes {shapes} do not broadcast") from None


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return axis % rank


def common_dtype(tensors: Sequence[Tensor]) -> str:
    dtypes = [tensor.dtype for tensor in tensors]
    require(len(set(dtypes)) == 1, f"operand types {dtypes} differ")
    return dtypes[0]


def like_input(call: Call) -> list[Result]:
    return [(call[0].shape, call[0].dtype)]


def with_margins(x: np.ndarray, margins: Sequence[Sequence[int]], fill: Any) -> np.ndarray:
    """As `np.pad`, which takes ten times as long on a small array."""
    if not any(map(any, margins)):
        return x
    padded = np.full([n + sum(m) for n, m in zip(x.shape, margins, strict=True)], fill, x.dtype)
    padded[tuple(slice(m[0], m[0] + n) for n, m in zip(x.shape, margins, strict=True))] = x
    return padded
