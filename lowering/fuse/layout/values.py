"""A value as a stored tensor and a pending rearrangement, which is made only when it is needed."""

from __future__ import annotations

from collections.abc import Sequence

from grammar.frozen import frozen
from lowering.fuse.queries import PREFERRED_RANK
from lowering.graph.builder import Builder
from lowering.graph.ir import Shape, Tensor
from lowering.graph.shapes import without_units
from lowering.graph.strides import Order, stored_order

Transposition = tuple[Shape, list[int]]


@frozen
class Value:
    """The elements of `stored`, in another `order`."""

    stored: Tensor
    order: Order

    @staticmethod
    def of(tensor: Tensor) -> Value:
        return Value(tensor, Order.plain(tensor.size))


class ValueBuilder(Builder):
    """Makes each rearrangement at most once, whatever shapes it is asked for in."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[tuple[Tensor, Order], Tensor] = {}

    def realize(self, value: Value, shape: Shape) -> Tensor:
        if value.order.is_plain:
            return self.reshape(value.stored, shape)
        key = self.before_reshapes(value.stored), value.order
        if key not in self._made:
            source, permutation = _transposition(value, shape)
            self._made[key] = self.op("TRANSPOSE", self.reshape(value.stored, source), permutation)
        return self.reshape(self._made[key], shape)

    def is_realized(self, value: Value) -> bool:
        return (
            value.order.is_plain or (self.before_reshapes(value.stored), value.order) in self._made
        )

    def transpose(self, value: Value, shape: Shape, permutation: Sequence[int]) -> Value:
        """`value` in `shape`, transposed. The two orders become one if they can."""
        order = value.order.transposed(shape, permutation)
        longest = max(PREFERRED_RANK, len(value.order.digits), len(without_units(shape)))
        if order is not None and len(order.digits) <= longest:
            return Value(value.stored, order)
        return self.transpose(Value.of(self.realize(value, shape)), shape, permutation)


def _transposition(value: Value, shape: Shape) -> Transposition:
    """A shape to transpose from, and the permutation. It keeps the axes at hand if it can."""
    forms = [_keeping_source(value, shape), transposition_to(value.order, shape)]
    usable = [form for form in forms if form and len(form[0]) <= PREFERRED_RANK]
    if usable:
        return max(usable, key=lambda form: len(form[0]))
    fewest = transposition_to(value.order, tuple(digit.extent for digit in value.order.digits))
    assert fewest is not None
    return fewest


def _places(order: Order, shape: Shape) -> tuple[list[int], list[int]] | None:
    """The axes longer than 1, as they are and in stored order, if each is a single digit."""
    axes = order.by_axis(shape)
    if axes is None or any(len(digits) > 1 for digits in axes):
        return None
    long = [axis for axis, digits in enumerate(axes) if digits]
    return long, [long[index] for index in stored_order([axes[axis][0] for axis in long])]


def _keeping_source(value: Value, shape: Shape) -> Transposition | None:
    source = value.stored.shape
    if not (places := _places(value.order.inverse(), source)):
        return None
    pattern = shape if len(shape) == len(source) and shape.count(1) == source.count(1) else source
    long, units = iter(places[1]), (axis for axis, extent in enumerate(source) if extent == 1)
    return source, [next(units if extent == 1 else long) for extent in pattern]


def transposition_to(order: Order, shape: Shape) -> Transposition | None:
    """A shape and a permutation that give exactly `shape`, if there are such."""
    if not (places := _places(order, shape)):
        return None
    source, permutation = list(shape), list(range(len(shape)))
    for slot, axis in zip(*places, strict=True):
        source[slot], permutation[axis] = shape[axis], slot
    return tuple(source), permutation
