"""Proves that two formulas of one variable agree to a tolerance, on every finite float32.

The floats are cut into cells. Interval arithmetic bounds each formula's slope on a cell, and the
mean value theorem then bounds their distance there. A cell where that is too loose, or where a
select may go either way, is cut again, if need be down to single floats. So a threshold or a spike
between two samples, as in `gelu(x) + exp(-1e12 * (x - 3.0001)²)`, cannot hide. The arithmetic is
float64, whose own rounding is far below any tolerance here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grammar.frozen import frozen
from lowering.graph.kinds import NAMED_CLAMPS
from lowering.graph.operation import CLAMPS

MOST_CELLS = 1 << 20
# A power of this stands for an overflow of float32, and its square still fits float64.
LARGEST_EXPONENT = 200.0

# Row 0 has the low end for each cell, and row 1 the high end. NaN is an unknown end.
Interval = np.ndarray


class Step(NamedTuple):
    """An element-wise op, or a CONSTANT. Operand 0 is the variable, and n the nth step's result."""

    kind: str
    operands: tuple[int, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


Formula = tuple[Step, ...]


def stays_close(
    formula: Formula, target: Formula, allowed: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> bool:
    """`allowed` gives the tolerance on each cell, from the least |x| and |target(x)| there."""
    # A cell is a range of bit patterns. The first ones are zero and the powers of two.
    edges = np.array([0, 1, *range(1 << 23, 256 << 23, 1 << 23)])
    first, last = (np.append(ends, ends + (1 << 31)) for ends in (edges[:-1], edges[1:] - 1))
    spent = 0
    with np.errstate(all="ignore"):
        while first.size and (spent := spent + first.size) <= MOST_CELLS:
            centre = (first + last) // 2
            cells, middle = np.sort(_floats([first, last]), axis=0), _floats([centre])
            wanted = _enclose(target, middle).value
            error = _largest(_enclose(formula, middle).value - wanted)
            if not np.all(error <= allowed(_least(middle), _least(wanted))):
                return False
            known = _enclose(target, cells)
            drift = _largest((_enclose(formula, cells) - known).slope) * _largest(cells - middle)
            is_open = ~(error + drift <= allowed(_least(cells), _least(known.value)))
            first, centre, last = (ends[is_open & (first < last)] for ends in (first, centre, last))
            first, last = np.append(first, centre + 1), np.append(centre, last)
    return not first.size


@frozen
class Jet:
    """Bounds of a function and of its derivative. One row stands for both ends."""

    value: Interval
    slope: Interval

    def __add__(self, other: Jet) -> Jet:
        return Jet(self.value + other.value, self.slope + other.slope)

    def __neg__(self) -> Jet:
        return Jet(-self.value[::-1], -self.slope[::-1])

    def __sub__(self, other: Jet) -> Jet:
        return self + -other

    def __mul__(self, other: Jet) -> Jet:
        slope = _times(self.value, other.slope) + _times(self.slope, other.value)
        return Jet(_times(self.value, other.value), slope)

    def chained(self, value: Interval, derivative: Interval) -> Jet:
        """A function of this one, by the chain rule."""
        return Jet(value, _times(derivative, self.slope))


def _number(value: float) -> Jet:
    return Jet(np.full((1, 1), value, np.float64), np.zeros((1, 1)))


ZERO, ONE, UNKNOWN = _number(0), _number(1), Jet(np.full((1, 1), np.nan), np.full((1, 1), np.nan))


def _enclose(formula: Formula, cells: Interval) -> Jet:
    jets = [Jet(cells, np.ones((1, 1)))]
    for kind, operands, options in formula:
        jets.append(JETS[kind](*(jets[n] for n in operands), **dict(options)))
    return jets[-1]


def _either(surely: np.ndarray, a: Jet, surely_not: np.ndarray, b: Jet) -> Jet:
    value = np.where(surely, a.value, np.where(surely_not, b.value, np.nan))
    return Jet(value, np.where(surely, a.slope, np.where(surely_not, b.slope, np.nan)))


def _less(a: Jet, b: Jet) -> Jet:
    return _either(a.value[-1] < b.value[0], ONE, a.value[0] >= b.value[-1], ZERO)


def _select(condition: Jet, a: Jet, b: Jet) -> Jet:
    return _either(condition.value[0] == 1, a, condition.value[-1] == 0, b)


def _maximum(a: Jet, b: Jet) -> Jet:
    return _either(a.value[0] >= b.value[-1], a, b.value[0] >= a.value[-1], b)


def _clamp(a: Jet, low: float, high: float) -> Jet:
    return -_maximum(-_maximum(a, _number(low)), _number(-high))


def _inverse(a: Jet) -> Jet:
    value = np.where(a.value[0] * a.value[-1] > 0, 1 / a.value[::-1], np.nan)
    return a.chained(value, -_times(value, value)[::-1])


def _power(a: Jet, exponent: Jet) -> Jet:
    is_square, is_cube = (np.all(exponent.value == n) for n in (2, 3))
    return a * a if is_square else a * a * a if is_cube else UNKNOWN


def _exp(a: Jet) -> Jet:
    capped = -_maximum(-a, _number(-LARGEST_EXPONENT))
    value = np.exp(capped.value)
    return capped.chained(value, value)


def _logistic(a: Jet) -> Jet:
    value = 1 / (1 + np.exp(-a.value))
    return a.chained(value, _times(value, 1 - value[::-1]))


def _tanh(a: Jet) -> Jet:
    value = np.tanh(a.value)
    return a.chained(value, 1 - _times(value, value)[::-1])


def _gelu(a: Jet, approximate: bool) -> Jet:
    if approximate:
        return a * _logistic(_number(math.sqrt(8 / math.pi)) * (a + _number(0.044715) * a * a * a))
    share = np.vectorize(math.erfc, otypes=[float])(-a.value / math.sqrt(2)) / 2
    density = np.exp(-_times(a.value, a.value)[::-1] / 2) / math.sqrt(2 * math.pi)
    return a * a.chained(share, density)


# The operations that a formula may have. A truth value is 0 or 1.
JETS: dict[str, Callable[..., Jet]] = {
    "CONSTANT": _number,
    "ADD": lambda a, b, **_: a + b,
    "SUB": lambda a, b, **_: a - b,
    "MUL": lambda a, b, **_: a * b,
    "DIV": lambda a, b, **_: a * _inverse(b),
    "CAST": lambda truth: truth,
    "NEG": Jet.__neg__,
    "SQUARE": lambda a: a * a,
    "POW": _power,
    "EXP": _exp,
    "LOGISTIC": _logistic,
    "TANH": _tanh,
    "GELU": _gelu,
    "ABS": lambda a: _maximum(a, -a),
    "SIGN": lambda a: _less(ZERO, a) - _less(a, ZERO),
    "MAXIMUM": _maximum,
    "MINIMUM": lambda a, b: -_maximum(-a, -b),
    "LESS": _less,
    "GREATER": lambda a, b: _less(b, a),
    "LESS_EQUAL": lambda a, b: ONE - _less(b, a),
    "GREATER_EQUAL": lambda a, b: ONE - _less(a, b),
    "LOGICAL_NOT": lambda a: ONE - a,
    "LOGICAL_AND": lambda a, b: _select(a, b, ZERO),
    "LOGICAL_OR": lambda a, b: _select(a, ONE, b),
    "SELECT_V2": _select,
    "LEAKY_RELU": lambda a, alpha: _select(_less(a, ZERO), _number(alpha) * a, a),
    "ELU": lambda a: _select(_less(a, ZERO), _exp(a) - ONE, a),
    "HARD_SWISH": lambda a: a * _clamp(a + _number(3), 0, 6) * _number(1 / 6),
    **{kind: partial(_clamp, low=CLAMPS[kind][0], high=CLAMPS[kind][1]) for kind in NAMED_CLAMPS},
}


def _floats(patterns: list[np.ndarray]) -> Interval:
    return np.array(patterns).astype(np.uint32).view(np.float32).astype(np.float64)


def _times(a: Interval, b: Interval) -> Interval:
    corners = np.concatenate([end * b for end in a])
    return corners if len(corners) == 1 else np.array([corners.min(axis=0), corners.max(axis=0)])


def _largest(a: Interval) -> np.ndarray:
    return np.abs(a).max(axis=0)


def _least(a: Interval) -> np.ndarray:
    return np.maximum(np.maximum(a[0], -a[-1]), 0)
