"""A graph under construction whose tensors are filled only up to a length given at run time."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from lowering.fuse.lengths import needs
from lowering.fuse.lengths.needs import Need
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor


class Unbounded(Exception):
    """The op has no form that follows the length."""


class Padded:
    """`values` and `needs` are by tensor of the graph at the limit.

    `zeroed` tensors hold zeros past the length along their last axis, and `finite` ones hold
    nothing there that a product with zero would keep. `roomy` has, for each cache that grows, the
    input that already has room for what is appended.
    """

    def __init__(self, name: str, limit: int) -> None:
        self.builder = Builder()
        self.limit = limit
        self.length = self.builder.input((1,), "int32", name)
        self.values: dict[Tensor, Tensor] = {}
        self.needs: dict[Tensor, Need] = {}
        self.zeroed: set[Tensor] = set()
        self.finite: set[Tensor] = set()
        self.roomy: dict[Tensor, Tensor] = {}

    def value(self, tensor: Tensor) -> Tensor:
        return self.values.get(tensor, tensor)

    def need(self, tensor: Tensor) -> Need:
        return self.needs.get(tensor, needs.fixed(tensor.rank))

    def copy(self, op: Op, changed: dict[int, Tensor] | None = None) -> tuple[Tensor, ...]:
        """`op` on the new operands, or on those that are `changed`, by position."""
        inputs = enumerate(op.inputs_through(self.values))
        return self.builder.copy(op, [(changed or {}).get(at, tensor) for at, tensor in inputs])

    def exists(self, need: Need) -> Tensor:
        return self.builder.op("GREATER_EQUAL", self.length, need.astype(np.int32))

    def filled(self, tensor: Tensor, need: Need, filler: float) -> Tensor:
        """With `filler` where `need` is not met."""
        other = np.array(filler, tensor.dtype)
        return self.builder.op("SELECT_V2", self.exists(need), self.value(tensor), other)

    def masked(self, tensor: Tensor, axes: Collection[int], filler: float) -> Tensor:
        """With `filler` past the length along `axes`."""
        need = self.need(tensor)
        if not needs.varies(need, axes):
            return self.value(tensor)
        return self.filled(tensor, needs.along(need, axes), filler)

    def shifted(self, positions: np.ndarray, rows: np.ndarray | int) -> Tensor:
        """`positions` at the limit, moved back by `rows` for each one that the length is less."""
        moved = self.builder.op("MUL", self.length, np.int32(rows).reshape(-1))
        return self.builder.op("ADD", moved, (positions - rows * self.limit).astype(np.int32))
