"""Values across lanes. A lane is one invocation of the batch.

A leaf is one WGSL scalar: a NumPy scalar while all lanes agree, else an array with one element for
each lane, or either of those `Tainted`. A composite is a flat list of leaves. No array is ever
changed in place, so the same object always means the same values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from grammar.types import Array, Atomic, Matrix, Scalar, Struct, Type, Vector

Leaf = Any
Value = Any
Code = Callable[[], Value]
Operation = Callable[..., Any]


class Irregular(Exception):
    """Turns that were being run at once, with a row for each, must be run one by one."""


def _carrying(function: Operation) -> tuple[Operation, Operation]:
    """An operator and its reflection, whose result is as undefined as their operands."""
    return (
        lambda self, other: carry(function, (self, other)),
        lambda self, other: carry(function, (other, self)),
    )


def _absorbing(function: Operation, absorbs: Operation) -> tuple[Operation, Operation]:
    """As `_carrying`, but a defined operand that `absorbs` (0 in a product) settles the result."""

    def apply(self: Tainted, other: Leaf) -> Leaf:
        value, causes = plain(other), causes_of(other)
        mine = self.causes * ~(absorbs(value) & (causes == 0))
        theirs = causes * ~(absorbs(self.value) & (self.causes == 0))
        return taint(function(self.value, value), np.maximum(mine, theirs))

    return apply, apply


class Tainted:
    """A leaf that is undefined wherever `causes`, the number of a fault, is not 0."""

    __slots__ = ("value", "causes")
    __array_ufunc__ = None  # NumPy's operators defer to those below, at no cost to plain leaves

    def __init__(self, value: Any, causes: Any) -> None:
        self.value, self.causes = value, causes

    __add__, __radd__ = _carrying(operator.add)
    __sub__, __rsub__ = _carrying(operator.sub)
    __truediv__, __rtruediv__ = _carrying(operator.truediv)
    __xor__, __rxor__ = _carrying(operator.xor)
    __lt__, __gt__ = _carrying(operator.lt)
    __le__, __ge__ = _carrying(operator.le)
    __eq__ = _carrying(operator.eq)[0]
    __ne__ = _carrying(operator.ne)[0]
    __mul__, __rmul__ = _absorbing(operator.mul, lambda value: value == 0)
    __and__, __rand__ = _absorbing(operator.and_, lambda value: value == 0)
    __or__, __ror__ = _absorbing(operator.or_, lambda value: ~value == 0)

    def __neg__(self) -> Tainted:
        return Tainted(-self.value, self.causes)

    def __invert__(self) -> Tainted:
        return Tainted(~self.value, self.causes)


DEFINED = np.int32(0)


def plain(leaf: Leaf) -> Any:
    return leaf.value if type(leaf) is Tainted else leaf


def causes_of(leaf: Leaf) -> Any:
    return leaf.causes if type(leaf) is Tainted else DEFINED


def merged_causes(leaves: Iterable[Leaf]) -> Any:
    return reduce(np.maximum, (leaf.causes for leaf in leaves if type(leaf) is Tainted), DEFINED)


def taint(leaf: Leaf, causes: Any) -> Leaf:
    if not np.count_nonzero(causes):
        return leaf
    if type(leaf) is Tainted:
        return Tainted(leaf.value, np.maximum(leaf.causes, causes))
    return Tainted(leaf, causes)


def carry(function: Operation, leaves: Sequence[Leaf]) -> Leaf:
    return taint(function(*map(plain, leaves)), merged_causes(leaves))


def strict(function: Operation) -> Operation:
    """`function` of plain leaves, extended to tainted ones."""

    def apply(*leaves: Leaf) -> Leaf:
        for leaf in leaves:
            if type(leaf) is Tainted:
                return carry(function, leaves)
        return function(*leaves)

    return apply


def choose(condition: Leaf, if_true: Leaf, if_false: Leaf) -> Leaf:
    """Lane by lane. What is not chosen does not taint the result."""
    if type(condition) is Tainted:
        return taint(choose(condition.value, if_true, if_false), condition.causes)
    if type(condition) is not np.ndarray:
        return if_true if condition else if_false
    if type(if_true) is Tainted or type(if_false) is Tainted:
        causes = np.where(condition, causes_of(if_true), causes_of(if_false))
        return taint(np.where(condition, plain(if_true), plain(if_false)), causes)
    return np.where(condition, if_true, if_false)


def collapsed(values: np.ndarray) -> Leaf:
    return values[0] if (values == values[0]).all() else values


class Mask:
    """The lanes that are running. `full` if that is all of them."""

    __slots__ = ("bits", "count", "full", "_lanes")

    def __init__(self, bits: np.ndarray, count: int) -> None:
        self.bits, self.count, self.full = bits, count, count == len(bits)
        self._lanes: np.ndarray | None = None

    @property
    def lanes(self) -> np.ndarray:
        if self._lanes is None:
            self._lanes = self.bits.nonzero()[0]
        return self._lanes

    def pack(self, values: Any) -> np.ndarray:
        """A plain leaf as an array with one element for each running lane."""
        if type(values) is not np.ndarray:
            return np.full(self.count, values)
        return values if self.full else values.take(self.lanes)

    def unpack(self, values: np.ndarray) -> np.ndarray:
        spread = np.zeros(len(self.bits), values.dtype)
        spread[self.lanes] = values
        return spread


NOBODY = Mask(np.zeros(1, bool), 0)


def rejoin(whole: Mask, parts: Sequence[Mask]) -> Mask:
    """The union of disjoint `parts` of `whole`."""
    count = sum([part.count for part in parts])
    if count == whole.count:
        return whole
    left = [part for part in parts if part.count]
    if len(left) <= 1:
        return left[0] if left else NOBODY
    return Mask(reduce(operator.or_, (part.bits for part in left)), count)


def is_leaf(type_: Type | None) -> bool:
    return isinstance(type_, Scalar | Atomic)


def leaf_count(type_: Type) -> int:
    match type_:
        case Vector() | Matrix() | Array():
            return (type_.count or 1) * leaf_count(type_.element)
        case Struct():
            return sum(leaf_count(member.type) for member in type_.members)
    return 1
