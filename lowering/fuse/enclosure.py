"""Proves that a formula of one variable is close to a known function, on every float.

In go element-wise ops and the function; out comes whether it was proved. Interval arithmetic
bounds the formula and its slope on each cell of the line. The mean value theorem then bounds its
distance from the function, and a cell where that is too loose is halved. So a threshold or a spike
between two points, as in `gelu(x) + exp(-1e12 * (x - 3.0001)²)`, cannot hide.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lowering.graph.ir import Op, Tensor

MOST_CELLS = 1 << 18
# Powers beyond this are zero or infinite in float32, and their squares still fit float64.
LARGEST_EXPONENT = 200.0

# An interval for each cell: the low ends, and the high ends. NaN is an unknown end.
Interval = np.ndarray


class Curve(NamedTuple):
    """A function at some points: its values, its slopes, and the error that is allowed there.

    `bend` bounds its second derivative within `radius` of each.
    """

    value: np.ndarray
    slope: np.ndarray
    bend: np.ndarray
    allowed: np.ndarray


class _Jet(NamedTuple):
    value: Interval
    slope: Interval


def stays_close(
    ops: Sequence[Op], x: Tensor, known: Callable[[np.ndarray, np.ndarray], Curve]
) -> bool:
    """`ops` run in order. `known(middles, radii)` describes the function on each cell."""
    edges = 2.0 ** np.arange(-149, 129)
    cells = np.array([edges[:-1], edges[1:]])
    cells = np.concatenate([cells, -cells[::-1], np.zeros((2, 1))], axis=1)
    spent = 0
    with np.errstate(all="ignore"):
        while cells.size:
            spent += cells.shape[1]
            middle, radius = cells.mean(axis=0), (cells[1] - cells[0]) / 2
            curve = known(middle, radius)
            error = _size(_enclose(ops, x, middle[None]).value - curve.value)
            if spent > MOST_CELLS or not np.all(error <= curve.allowed):
                return False
            steepest = _size(_enclose(ops, x, cells).slope - curve.slope) + curve.bend * radius
            is_open = (radius > 0) & ~(error + steepest * radius <= curve.allowed)
            (low, high), middle = cells[:, is_open], middle[is_open]
            cells = np.concatenate([[low, middle], [middle, high]], axis=1)
    return True


def _enclose(ops: Sequence[Op], x: Tensor, cells: Interval) -> _Jet:
    """An interval with one row is a point."""
    jets = {x: _Jet(cells, np.ones((1, 1)))}
    for op in ops:
        operands = [
            jets[t] if t.data is None else _Jet(np.full((1, 1), t.data.item()), np.zeros((1, 1)))
            for t in op.operands
        ]
        jets[op.output] = _apply(op, operands[0], operands[-1])
    return jets[ops[-1].output]


def _apply(op: Op, a: _Jet, b: _Jet) -> _Jet:
    match op.kind:
        case "ADD":
            return _Jet(a.value + b.value, a.slope + b.slope)
        case "SUB":
            return _Jet(a.value - b.value[::-1], a.slope - b.slope[::-1])
        case "NEG":
            return _Jet(-a.value[::-1], -a.slope[::-1])
        case "MUL" | "SQUARE":
            return _product(a, b)
        case "DIV":
            inverse = np.where(np.isnan(_sign(b.value)), np.nan, 1 / b.value[::-1])
            return _product(a, _chained(b, inverse, -_times(inverse, inverse)[::-1]))
        case "POW" if op.operands[1].data is not None and b.value.item() in (2, 3):
            square = _product(a, a)
            return square if b.value.item() == 2 else _product(square, a)
        case "ABS":
            return _chained(a, np.sort(np.abs(a.value), axis=0), _sign(a.value)[None])
        case "SIGN":
            return _chained(a, np.sign(a.value), 0 * _sign(a.value)[None])
        case "EXP":
            power = np.exp(np.minimum(a.value, LARGEST_EXPONENT))
            return _chained(a, power, power * (a.value[:1] < LARGEST_EXPONENT))
        case "TANH":
            value = np.tanh(a.value)
            return _chained(a, value, 1 - _times(value, value)[::-1])
        case "LOGISTIC":
            value = 1 / (1 + np.exp(-a.value))
            return _chained(a, value, _times(value, 1 - value[::-1]))
    return _Jet(a.value * np.nan, a.slope * np.nan)


def _chained(inner: _Jet, value: Interval, slope: Interval) -> _Jet:
    return _Jet(value, _times(slope, inner.slope))


def _product(a: _Jet, b: _Jet) -> _Jet:
    return _Jet(_times(a.value, b.value), _times(a.value, b.slope) + _times(a.slope, b.value))


def _times(a: Interval, b: Interval) -> Interval:
    corners = np.concatenate([end * b for end in a])
    return corners if len(corners) == 1 else np.array([corners.min(axis=0), corners.max(axis=0)])


def _sign(a: Interval) -> np.ndarray:
    """1 or -1, or unknown where the interval holds zero."""
    return np.where(a[0] > 0, 1.0, np.where(a[-1] < 0, -1.0, np.nan))


def _size(a: Interval) -> np.ndarray:
    return np.abs(a).max(axis=0)
