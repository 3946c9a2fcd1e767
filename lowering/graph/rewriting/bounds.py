"""The values that each tensor can hold, found from the graph alone.

In goes a tensor; out come its lowest and highest value, and whether it may be NaN. An input may
hold anything, so `x * x + 1e-5` lies in [1e-5, inf] or is NaN, and `cast(byte) / 255` is finite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.graph.arrays import integer_range
from lowering.graph.builder import Producers
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import NAMED_CLAMPS, PRODUCTS, bias_position, having
from lowering.graph.operation import CLAMPS
from lowering.graph.rewriting.norms import Squares, norm_of
from lowering.graph.table import OPERATIONS
from lowering.graph.traits import Trait

LARGEST, SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
# What `--assume-finite` promises of the inputs, and of the products of such values.
ORDINARY = 1e8
# Covers the rounding of any op, so that a clamp at the very end of a range is never idle.
MARGIN = 1e-3

_PICKS = (*having(Trait.PICKS | Trait.CLAMP), "RESIZE_NEAREST_NEIGHBOR")
_ON_INDICES = ("RESHAPE", "ADD", "SUB", "MAXIMUM", "MINIMUM", "FLOOR_MOD")
_RISING = having(Trait.RISING)


@frozen
class Bounds:
    """Each element lies between `low` and `high`, which may be infinite, or is NaN if `nan`."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = True

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return not self.nan and self.size <= LARGEST

    def clamped(self, low: float, high: float) -> Bounds:
        return Bounds(min(max(self.low, low), high), min(max(self.high, low), high), self.nan)


ANYTHING = Bounds()


class Analysis:
    """Bounds are found when first asked for. They hold on, since rewrites keep values."""

    def __init__(self, graph: Producers, assume_finite: bool) -> None:
        self._graph, self._assume_finite = graph, assume_finite
        self._known: dict[Tensor, Bounds] = {}

    def of(self, tensor: Tensor) -> Bounds:
        stack = [tensor]
        while stack:
            if stack[-1] in self._known:
                stack.pop()
            elif isinstance(found := self._find(stack[-1]), Bounds):
                self._known[stack[-1]] = found
            else:
                stack.append(found)
        return self._known[tensor]

    def _find(self, tensor: Tensor) -> Bounds | Tensor:
        """Its bounds, or an operand whose own are needed first."""
        op = self._graph.producer(tensor)
        if op is None:
            return _of_source(tensor, self._assume_finite)
        if tensor.dtype == "int32" and op.kind in _ON_INDICES and not tensor.quantization:
            missing = next((x for x in op.operands if x not in self._known), None)
            return missing or _of_index(op, [self._known[x] for x in op.operands])
        if op.subgraphs or tensor.dtype != "float32":
            return _of_type(tensor)
        clamp = CLAMPS[op.kind if op.kind in NAMED_CLAMPS else op.activation]
        if (norm := norm_of(self._graph, op)) and (size := _normalized_size(norm)):
            return Bounds(-size, size, not self._assume_finite).clamped(*clamp)
        is_mixing = op.kind in ("ADD", "SUB", "MUL") and len(set(op.operands)) > 1
        if is_mixing and ANYTHING in map(self._known.get, op.operands):
            return ANYTHING.clamped(*clamp)  # spares a walk up the other operand
        for operand in op.operands:
            if operand not in self._known:
                return operand
            if op.kind in PRODUCTS and self._known[operand].size == math.inf:
                return ANYTHING.clamped(*clamp)  # spares a pass over the weights
        operands = [self._known[operand] for operand in op.operands]
        found = _picked(op, operands) or _computed(op, operands)
        if self._assume_finite and _multiplies_ordinary_values(op, operands):
            found = found.clamped(-ORDINARY, ORDINARY)
        return found.clamped(*clamp)


def _normalized_size(norm: Squares) -> float | None:
    """x / sqrt(mean(x * x) + epsilon) is at most the root of the length of a row."""
    if norm.reduction.kind != "MEAN" or norm.factor != 1 or not norm.epsilon >= SMALLEST:
        return None
    return 2 * math.sqrt(norm.x.size / norm.total.size)  # twice, for squares that vanish


def _of_source(tensor: Tensor, assume_finite: bool) -> Bounds:
    """The bounds of a constant or of an input."""
    if tensor.data is not None and tensor.size and not tensor.quantization:
        low, high = float(tensor.data.min()), float(tensor.data.max())
        return ANYTHING if math.isnan(low) else Bounds(low, high, False)
    if assume_finite and tensor.dtype.startswith("float"):
        return Bounds(-ORDINARY, ORDINARY, False)
    return _of_type(tensor)


def _multiplies_ordinary_values(op: Op, operands: Sequence[Bounds]) -> bool:
    """A product of run-time values, or a layer, with no mask among its constants."""
    constants = [x for x, t in zip(operands, op.operands, strict=True) if t.data is not None]
    is_product = op.kind in PRODUCTS or (op.kind == "MUL" and not constants)
    return (
        is_product
        and all(x.is_finite and x.size <= ORDINARY**2 for x in operands)
        and all(x.size <= ORDINARY for x in constants)
    )


def _of_type(tensor: Tensor) -> Bounds:
    if tensor.dtype.startswith("float"):
        return ANYTHING
    low, high = (0, 1) if tensor.dtype == "bool" else integer_range(tensor.dtype)
    if not tensor.quantization:
        return Bounds(low, high, False)
    size = (high - low) * float(np.abs(tensor.quantization.scales).max())
    return Bounds(-size, size, False) if size <= LARGEST else ANYTHING


def _of_index(op: Op, operands: Sequence[Bounds]) -> Bounds:
    """These are exact, unless the arithmetic may wrap round."""
    if op.kind == "FLOOR_MOD":
        return Bounds(min(operands[1].low + 1, 0), max(operands[1].high - 1, 0), False)
    if op.kind not in ("ADD", "SUB"):
        return _picked(op, operands) or operands[0]
    (low, high), whole = _extremes(op, operands), _of_type(op.output)
    fits = op.activation == "NONE" and whole.low <= low and high <= whole.high
    return Bounds(float(low), float(high), False) if fits else whole


def _picked(op: Op, operands: Sequence[Bounds]) -> Bounds | None:
    """For an op whose results are elements of its operands, or zero."""
    if op.kind in ("MAXIMUM", "MINIMUM"):
        (a, b), pick = operands, max if op.kind == "MAXIMUM" else min
        return Bounds(pick(a.low, b.low), pick(a.high, b.high), a.nan or b.nan)
    if not OPERATIONS[op.kind].moves and op.kind not in _PICKS:
        return None
    sources = [x for x, t in zip(operands, op.operands, strict=True) if t.dtype == "float32"]
    if op.kind == "PAD":
        sources.append(Bounds(0, 0, False))
    if not sources:
        return None
    low, high = min(x.low for x in sources), max(x.high for x in sources)
    return Bounds(low, high, any(x.nan for x in sources))


def _computed(op: Op, operands: Sequence[Bounds]) -> Bounds:
    with np.errstate(all="ignore"):
        extremes = np.array(_extremes(op, operands), np.float64)
    if not extremes.size or np.isnan(extremes).any():
        return ANYTHING
    low, high = -_raised(-float(extremes.min())), _raised(float(extremes.max()))
    return Bounds(low, high, not all(x.is_finite for x in operands))


def _raised(high: float) -> float:
    """An upper bound that rounding, overflow and flushing to zero cannot pass."""
    high *= 1 + math.copysign(MARGIN, high)
    if -SMALLEST < high < 0:
        return 0.0
    return math.inf if high > LARGEST else max(high, -LARGEST)


def _extremes(op: Op, operands: Sequence[Bounds]) -> Sequence[float] | np.ndarray:
    """Values that span the results on real numbers. There are none if nothing is known."""
    x, y = operands[0], operands[-1]
    ends, others = np.array([x.low, x.high], np.float64), np.array([y.low, y.high], np.float64)
    sizes = np.array([max(x.low, -x.high, 0), x.size], np.float64)
    match op.kind:
        case "CAST" | "DEQUANTIZE" | "MEAN":
            return ends
        case "NEG":
            return -ends
        case "ABS":
            return sizes
        case "SQUARE" | "MUL" if len(set(op.operands)) == 1:
            return sizes**2
        case "SQUARED_DIFFERENCE":
            return [0, np.square(sizes[1] + y.size)]
        case "ADD":
            return ends + others
        case "SUB":
            return ends - others[::-1]
        case "MUL":
            # An end of zero times an infinite one spans nothing: it is NaN, which `nan` allows.
            return np.nan_to_num(np.outer(ends, others), posinf=np.inf, neginf=-np.inf)
        case "DIV" if y.low > 0 or y.high < 0:
            return np.nan_to_num(np.divide.outer(ends, others), posinf=np.inf, neginf=-np.inf)
        case "RSQRT" if x.low >= SMALLEST:
            return ends**-0.5
        case "SUM":
            return ends * (op.operands[0].size / max(op.output.size, 1))
        case "SOFTMAX":
            return [0, 1]
        case "SIN" | "COS" | "SIGN":
            return [-1, 1]
        case "GELU":
            return [-1, max(x.high, 0)]
        case "AVERAGE_POOL_2D":
            return ends
        case kind if kind in PRODUCTS:
            size = _product_size(op, operands)
            return [-size, size]
        case kind if kind in _RISING:
            return OPERATIONS[kind].reference(op, ends)
    return []


def _product_size(op: Op, operands: Sequence[Bounds]) -> float:
    if op.kind == "BATCH_MATMUL":
        terms = op.operands[0].shape[-2 if op.options["adj_x"] else -1]
        return terms * operands[0].size * operands[1].size
    weights = op.operands[1]
    if op.kind == "FULLY_CONNECTED" and weights.data is not None and not weights.quantization:
        gain = float(np.abs(weights.data).sum(axis=1).max(initial=0))
    else:
        gain = weights.size / op.output.shape[-1] * operands[1].size
    x = operands[2 if op.kind == "TRANSPOSE_CONV" else 0]
    return gain * x.size + sum(bias.size for bias in operands[bias_position(op) :])
