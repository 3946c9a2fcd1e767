"""The state of one walk over a graph: where each old tensor's elements now lie."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

from lowering.fuse.layout.storage import Storage
from lowering.fuse.layout.values import Value, ValueBuilder
from lowering.fuse.queries import PREFERRED_RANK
from lowering.graph.ir import Op, Shape, Tensor


class Policy(Enum):
    """When a transpose sinks through an op. Reshapes always do."""

    NEVER = auto()
    IF_FREE = auto()  # if no other operand must be transposed to match
    ALWAYS = auto()


class Walk:
    """`out` is the new graph. `origins` has the old tensor that each of its ops was made for."""

    def __init__(self, policy_at: Callable[[Tensor], Policy]) -> None:
        self.policy_at = policy_at
        self.out = ValueBuilder()
        self.values: dict[Tensor, Value] = {}
        self.origins: dict[Op, Tensor] = {}
        self.has_declined = False  # would `Policy.ALWAYS` have given another graph?

    def value(self, tensor: Tensor) -> Value:
        return self.values.get(tensor) or Value.of(tensor)

    def tensor(self, tensor: Tensor) -> Tensor:
        """The new tensor with the same elements, order and shape."""
        return self.realize(self.value(tensor), tensor.shape, tensor)

    def realize(self, value: Value, shape: Shape, origin: Tensor) -> Tensor:
        made = self.out.realize(value, shape)
        self.note(made, origin)
        return made

    def transpose(self, tensor: Tensor, shape: Shape, permutation: Sequence[int]) -> Value:
        value = self.out.transpose(self.value(tensor), shape, permutation)
        self.note(value.stored, tensor)
        return value

    def note(self, made: Tensor, origin: Tensor) -> None:
        if op := self.out.producer(self.out.before_reshapes(made)):
            self.origins.setdefault(op, origin)

    def is_static(self, tensor: Tensor) -> bool:
        return self.out.is_static(self.value(tensor).stored)

    def lead(self, operands: Iterable[Tensor]) -> Tensor:
        """The operand whose storage the others follow: one with a transpose pending, or else the
        one whose shape says the most."""

        def appeal(tensor: Tensor) -> tuple[bool, bool, int]:
            value = self.value(tensor)
            return not value.order.is_plain, value.stored.rank <= PREFERRED_RANK, value.stored.rank

        return max(operands, key=appeal)

    def storage(self, x: Tensor) -> Storage | None:
        """How x is stored, if running an op there may save a transpose, a reshape or an axis."""
        value = self.value(x)
        gains = x.rank > PREFERRED_RANK or value.stored.shape != x.shape
        gains = gains if value.order.is_plain else self.may_sink(x)
        return Storage.of(value, x.shape) if gains else None

    def may_sink(self, tensor: Tensor) -> bool:
        return self.policy_at(tensor) is not Policy.NEVER

    def may_force(self, tensor: Tensor) -> bool:
        """Whether its transpose may sink at the price of another."""
        self.has_declined = True
        return self.policy_at(tensor) is Policy.ALWAYS

    def may_impose(
        self, lead: Tensor, storage: Storage, operands: Sequence[Tensor], extents: Sequence[Shape]
    ) -> bool:
        """Whether operands with these extents may be brought into the order of `storage`."""
        if all(self.value(tensor).order.is_plain for tensor in operands):
            return True
        if not self.may_sink(lead):
            return False
        for tensor, own in zip(operands, extents, strict=True):
            value = self.value(tensor)
            order = value.order.transposed(own, storage.stored)
            is_free = order and self.out.is_realized(Value(value.stored, order))
            if not (is_free or self.is_static(tensor)):
                return self.may_force(lead)
        return True
