"""The algebra of reshapes and transposes: any chain of them is one order of a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from grammar.frozen import frozen
from lowering.graph.ir import Shape

Label = TypeVar("Label")


class Digit(NamedTuple):
    """One digit of an element's number: it has `extent` values, `stride` stored elements apart."""

    extent: int
    stride: int


@frozen
class Order:
    """Where each element of a tensor is stored: its digits, the most significant first.

    It has no shape, so a reshape does not change it. Neighbouring digits that could be one are.
    """

    digits: tuple[Digit, ...]

    @staticmethod
    def of(digits: Iterable[Digit]) -> Order:
        merged: list[Digit] = []
        for extent, stride in digits:
            if merged and merged[-1].stride == extent * stride:
                merged[-1] = Digit(merged[-1].extent * extent, stride)
            elif extent > 1:
                merged.append(Digit(extent, stride))
        return Order(tuple(merged))

    @staticmethod
    @lru_cache(1024)
    def plain(size: int) -> Order:
        return Order.of([Digit(size, 1)])

    @property
    def is_plain(self) -> bool:
        return len(self.digits) <= 1

    def by_axis(self, shape: Shape) -> list[list[Digit]] | None:
        """The digits of each axis, or None if an axis ends in the middle of a digit."""
        rest, axes = list(reversed(self.digits)), []
        for extent in shape:
            own = []
            while extent > 1:
                digit = rest.pop()
                if extent % digit.extent:
                    if digit.extent % extent:
                        return None
                    rest.append(Digit(digit.extent // extent, digit.stride))
                    digit = Digit(extent, digit.stride * rest[-1].extent)
                own.append(digit)
                extent //= digit.extent
            axes.append(own)
        return axes

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> Order | None:
        return _transposed(self.digits, tuple(shape), tuple(permutation))

    def inverse(self) -> Order:
        """Where each stored element is in the tensor."""
        places = strides_of([digit.extent for digit in self.digits])
        stored = stored_order(self.digits)
        return Order.of(Digit(self.digits[index].extent, places[index]) for index in stored)


@lru_cache(1024)
def _transposed(digits: tuple[Digit, ...], shape: Shape, permutation: Shape) -> Order | None:
    axes = Order(digits).by_axis(shape)
    return None if axes is None else Order.of(d for axis in permutation for d in axes[axis])


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def stored_order(digits: Sequence[Digit]) -> list[int]:
    """The positions of the digits, from the one that moves furthest in storage."""
    return sorted(range(len(digits)), key=lambda index: -digits[index].stride)


def merged_runs(axes: Iterable[tuple[int, Label]]) -> list[tuple[int, Label]]:
    """Labelled extents, with neighbours of one label multiplied and extents of 1 dropped."""
    runs: list[tuple[int, Label]] = []
    for extent, label in axes:
        if runs and runs[-1][1] == label:
            runs[-1] = runs[-1][0] * extent, label
        elif extent > 1:
            runs.append((extent, label))
    return runs


def labels_for(shape: Shape, runs: Sequence[tuple[int, Label]]) -> list[Label | None] | None:
    """The label of each axis of `shape` (None for an extent of 1), if each lies within one run."""
    labels: list[Label | None] = []
    rest = list(reversed(runs))
    for extent in shape:
        if extent == 1:
            labels.append(None)
            continue
        left, label = rest.pop()
        if left % extent:
            return None
        if left > extent:
            rest.append((left // extent, label))
        labels.append(label)
    return labels
