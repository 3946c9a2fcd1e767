"""Functions of one value, recognised by their values on a dense grid rather than by their form."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.nodes import Load
from lowering.formula.core.terms import Const, Term, walk
from lowering.formula.floats.algebra import factors

TOLERANCE = 1e-6
_EXACT = 2e-7  # but for the rounding of constants
_ROUNDING = 2.0**-24  # far out, x * (1 + tanh) is known only to within a rounding of x
_HALF_ROUNDING = 2.0**-11
_MOST_NODES = 96
_PIECEWISE = ("min", "max", "abs", "sign", "select", "lt", "le", "and", "or", "not")
_SMOOTH = ("exp", "log", "tanh", "sqrt", "rsqrt", "pow", "divide")
_SCALAR_OPS = frozenset((*_PIECEWISE, *_SMOOTH, "add", "mul", "neg"))


@dataclass(frozen=True)
class Activation:
    """The function is `scale` * kind(`sign` * `operand`). SILU stands for x * LOGISTIC(x)."""

    kind: str
    operand: Term
    scale: float
    sign: int
    options: dict[str, Any] = field(default_factory=dict)


def _logistic(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * np.array([math.erfc(-value / math.sqrt(2)) for value in x]) / 2


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


_Known = tuple[str, dict[str, Any], Callable[[np.ndarray], np.ndarray]]
_KNOWN: tuple[_Known, ...] = (
    ("RELU", {}, lambda x: np.maximum(x, 0)),
    ("RELU6", {}, lambda x: np.clip(x, 0, 6)),
    ("RELU_N1_TO_1", {}, lambda x: np.clip(x, -1, 1)),
    ("ABS", {}, np.abs),
    ("LOGISTIC", {}, _logistic),
    ("TANH", {}, np.tanh),
    ("SILU", {}, lambda x: x * _logistic(x)),
    ("HARD_SWISH", {}, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ("ELU", {}, lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0)))),
    ("GELU", {"approximate": True}, _gelu_tanh),
    ("GELU", {"approximate": False}, _gelu),
)
_SLOPES = np.array([[0.25], [-0.75], [3.5], [0.0], [-40.0]])
_ROUGH = np.array([2.0, -7.5, -2.5, -0.75, 0.4, 1.25, 4.5, 8.0])


@functools.cache
def _grid() -> np.ndarray:
    far = np.concatenate([np.logspace(-8, -2, 13), np.logspace(1, 4, 121), np.logspace(4, 30, 53)])
    return np.sort(np.concatenate([np.linspace(-12, 12, 1537), far, -far]))


def operands_of(term: Term, parameter: Term | None = None) -> list[Term]:
    """The subterms of which alone `term` is a function, innermost first, `term` last."""
    found, seen = [], {term, parameter}
    frontier = [(-term.serial, term)]
    while frontier and len(seen) < _MOST_NODES:
        _, newest = heapq.heappop(frontier)
        if not frontier and newest.kind == "float":
            found.append(newest)
        if newest.op not in _SCALAR_OPS:
            break
        for arg in newest.args:
            if arg.op != "const" and arg not in seen:
                seen.add(arg)
                heapq.heappush(frontier, (-arg.serial, arg))
    return found[::-1]


def activation_of(term: Term) -> Activation | None:
    for operand in operands_of(term)[:-1]:
        reached = walk(term, into=functools.partial(operator.is_not, operand))
        nodes = [node for node in reached if node is not operand and node.args]
        is_curved = any(node.op in _PIECEWISE or node.op in _SMOOTH for node in nodes)
        if is_curved and (found := _matched(term, operand, nodes)):
            return found
    return None


def _matched(term: Term, operand: Term, nodes: list[Term]) -> Activation | None:
    def values(x: np.ndarray, real: type = np.float64) -> np.ndarray:
        return np.broadcast_to(Evaluator({operand: x.astype(real)}, real=real)(term), x.shape)

    # max(x, 1e-9) is close to RELU, but it is written to keep a logarithm or a quotient finite.
    is_clamp = all(node.op in _PIECEWISE for node in nodes) or _ends_with_a_limit(term)
    is_cut = any(node.op in _PIECEWISE for node in nodes)
    for sign, rough in zip((1, -1), values(np.stack([_ROUGH, -_ROUGH])), strict=True):
        for kind, options, function in _candidates(rough):
            coarseness = _HALF_ROUNDING if kind == "GELU" and _is_half(operand, nodes) else 0
            scale = float(rough[0] / function(_ROUGH)[0])
            if abs(scale - round(scale)) < max(TOLERANCE * abs(scale), coarseness):
                scale = round(scale) or scale
            is_shorter = (scale, sign) == (1, 1) or len(nodes) > 2
            if not is_shorter or not _close(rough, function(_ROUGH), scale, coarseness).all():
                continue
            x = _with_break_points(operand, nodes)
            exact, single, expected = values(x), values(x, np.float32), function(sign * x)
            overflows = ~np.isfinite(single) & (np.abs(x) > 8)
            floor = 1e-15 * any(node.op in _SMOOTH for node in nodes)
            slack = _ROUNDING * np.abs(x) * (kind in ("GELU", "SILU")) + coarseness
            if (
                is_cut
                and kind in ("LOGISTIC", "SILU")
                and not keeps_the_tail(exact, scale * expected)
            ):
                continue
            if (overflows | _close(exact, expected, scale, slack)).all() and (
                not is_clamp
                or (overflows | np.isclose(exact, scale * expected, _EXACT, floor)).all()
            ):
                return Activation(kind, operand, scale, sign, options)
    return None


def keeps_the_tail(got: np.ndarray, expected: np.ndarray) -> bool:
    """A clamp that keeps a sigmoid from zero shows in its logarithm, however small it is."""
    return bool((~np.isfinite(got) | np.isclose(got, expected, 1e-5, 1e-38)).all())


@functools.cache
def _rough_shapes() -> np.ndarray:
    rows = np.stack([function(_ROUGH) for _, _, function in _KNOWN])
    return rows / rows[:, :1]


def _candidates(rough: np.ndarray) -> list[_Known]:
    """The functions that have about this shape at the rough points."""
    if not np.isfinite(rough).all() or not rough[0]:
        return []
    is_near = (np.abs(_rough_shapes() - rough / rough[0]) < 0.01).all(axis=1)
    found = list(itertools.compress(_KNOWN, is_near))
    alpha = float(np.float32(rough[1] / _ROUGH[1] * _ROUGH[0] / rough[0]))
    if 0 < alpha < 1:
        found.append(("LEAKY_RELU", {"alpha": alpha}, lambda x: np.where(x > 0, x, alpha * x)))
    return found


def _ends_with_a_limit(term: Term) -> bool:
    """Is the last thing done, but for scaling, to add a constant or to clamp at one?"""
    _, above, below = factors(term)
    last = above[0] if len(above) == 1 and not below else term
    return last.op in ("add", "min", "max") and any(arg.op == "const" for arg in last.args)


def _close(got: np.ndarray, expected: np.ndarray, scale: float, slack: Any = 0) -> np.ndarray:
    allowed = TOLERANCE * np.maximum(min(1, 2 / abs(scale)), np.abs(expected))
    return np.abs(got / scale - expected) <= np.maximum(allowed, slack)


def _with_break_points(operand: Term, nodes: list[Term]) -> np.ndarray:
    """The grid, and the points where a piece of the function ends, however short it is."""
    x = _grid()
    for node in sorted(nodes, key=lambda node: node.serial):
        if node.op in ("min", "max", "abs", "sign", "lt", "le"):
            evaluate = Evaluator({operand: x}, real=np.float64)
            with np.errstate(all="ignore"):
                gap = np.broadcast_to(
                    evaluate(node.args[0]) - (evaluate(node.args[1]) if node.args[1:] else 0),
                    x.shape,
                )
                at = np.flatnonzero(gap[:-1] * gap[1:] < 0)
                roots = x[at] - gap[at] * (x[at + 1] - x[at]) / (gap[at + 1] - gap[at])
            roots = roots[np.isfinite(roots)]
            x = np.sort(np.concatenate([x, roots, roots * (1 + 1e-9), roots * (1 - 1e-9)]))
    return x


def parametric_relu(term: Term) -> tuple[Term, Term] | None:
    """(x, slopes), if `term` is x where x > 0 and slopes * x elsewhere."""
    if term.op not in ("select", "add"):
        return None
    reached = itertools.islice(walk(term, into=lambda part: part.op in _SCALAR_OPS), 24)
    for slopes in [part for part in reached if part.op == "load" and part.free < term.free]:
        for operand in operands_of(term, slopes)[:-1]:
            x = _grid()
            got = Evaluator({operand: x, slopes: _SLOPES}, real=np.float64)(term)
            if operand is not slopes and np.allclose(
                got, np.where(x > 0, x, _SLOPES * x), TOLERANCE, 0
            ):
                return operand, slopes
    return None


def _is_half(operand: Term, nodes: list[Term]) -> bool:
    """Computed in f16, where even the constants are right only to f16's rounding."""
    numbers = [arg.value for node in nodes for arg in node.args if isinstance(arg, Const)]
    with np.errstate(over="ignore"):
        return (
            isinstance(operand, Load)
            and operand.cell.width == 16
            and all(np.float16(n) == np.float64(n) for n in numbers)
        )
