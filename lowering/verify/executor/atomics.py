"""Atomic read-modify-write operations. Running lanes take their turns in order."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowering.verify.executor.memory import Plane
from lowering.verify.executor.races import Site
from lowering.verify.executor.values import (
    Leaf,
    Tainted,
    Value,
    causes_of,
    merged_causes,
    plain,
    taint,
)

EXCHANGE = "atomicCompareExchangeWeak"
UPDATES: dict[str, np.ufunc] = {
    "atomicAdd": np.add,
    "atomicSub": np.subtract,
    "atomicMax": np.maximum,
    "atomicMin": np.minimum,
    "atomicAnd": np.bitwise_and,
    "atomicOr": np.bitwise_or,
    "atomicXor": np.bitwise_xor,
}


def update(
    name: str,
    plane: Plane,
    site: Site | None,
    address: tuple[int, Any],
    operands: list[Leaf],
    used: bool,
) -> Value:
    """Apply the atomic `name`. It returns nothing unless its result is `used`."""
    machine, (fixed, spread) = plane.machine, address
    mask = machine.drop_outside(spread) if type(spread) is Tainted else machine.mask
    cells = mask.pack(np.intp(0) if spread is None else plain(spread)) + fixed
    values = [mask.pack(plain(operand)) for operand in operands]
    undefined = machine.controlled(taint(np.False_, merged_causes([spread, *operands])))
    if site is not None and mask.count:
        undefined = plane.watch(site, fixed, plain(spread), undefined, mask, values[0], values[0])
    causes = mask.pack(causes_of(undefined))
    if plane.causes is not None:
        causes = np.maximum(causes, plane.causes.take(cells))
    plane.mark(cells, causes)
    if not used and name in UPDATES:
        UPDATES[name].at(plane.data, cells, values[0])
        return None
    seen = _take_turns(name, plane.data, cells, values)
    causes = np.maximum(mask.unpack(causes), causes_of(spread))
    old = taint(mask.unpack(seen), causes)
    return [old, taint(mask.unpack(seen == values[0]), causes)] if name == EXCHANGE else old


def _take_turns(
    name: str, data: np.ndarray, cells: np.ndarray, values: list[np.ndarray]
) -> np.ndarray:
    """The value that each lane found."""
    current = dict(zip(cells.tolist(), data.take(cells), strict=True))
    seen = []
    for cell, first, last in zip(cells.tolist(), values[0], values[-1], strict=True):
        old = current[cell]
        seen.append(old)
        if name in UPDATES:
            current[cell] = UPDATES[name](old, first)
        elif name != EXCHANGE or old == first:
            current[cell] = last
    data[list(current)] = list(current.values())
    return np.array(seen, data.dtype)
