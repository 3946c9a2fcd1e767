"""Decides which range each real tensor's grid covers.

A tensor need not cover values that no consumer can tell apart: what a RELU cuts off, a
logistic's flat tails, or logits too far below their row's peak to count. Those needs flow
backwards through the graph. This is also what turns a mask of -1e30 into an ordinary number.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import NAMED_CLAMPS
from lowering.graph.operation import CLAMPS
from lowering.quantize.grid import EVERYTHING, HUGE, Range, hull, is_real
from lowering.quantize.integers.operators import SELECTING, SHARING, real_operands
from lowering.quantize.observing.statistics import Statistics

# A tensor with several consumers takes one's wider grid, to save a QUANTIZE, at up to this cost.
SHARING_COST = 2.0
# A model input covers all that was seen in it, so that callers need not clip, at up to this cost.
INPUT_COST = 4.0
# Below these, the functions are zero to within an int16 step.
FLAT_BELOW = {"HARD_SWISH": -3.0, "GELU": -4.5}
# int16 can spare a bit, so that new data a little past the samples does not saturate.
HEADROOM = {"int8": 1.0, "int16": 2.0}
# But not for an operand of LOG or RSQRT that comes this near zero: their int16 tables are coarse.
NEAR_ZERO = 1 / 32
UNKNOWN = Range(-1.0, 1.0)


@frozen
class Ranges:
    """`saturated` are the tensors whose huge or infinite values matter, yet cannot be covered."""

    covered: Mapping[Tensor, Range]
    saturated: tuple[Tensor, ...]


def choose_ranges(
    graph: Graph,
    statistics: Mapping[Tensor, Statistics],
    dtype: str,
    floating: Collection[Op],
    preferred: Mapping[Tensor, Range],
) -> Ranges:
    """`preferred` has what a calibration method wants covered in place of all that was seen."""
    return _Chooser(statistics, dtype, preferred).choose(graph, floating)


class _Chooser:
    def __init__(
        self, statistics: Mapping[Tensor, Statistics], dtype: str, preferred: Mapping[Tensor, Range]
    ) -> None:
        self.statistics = statistics
        self.preferred = preferred
        self.dtype = dtype
        self.half_steps = 2.0 * 2 ** np.iinfo(dtype).bits
        self.headroom = HEADROOM[dtype]
        self.tight: set[Tensor] = set()
        self.covered: dict[Tensor, Range] = {}
        self.saturated: list[Tensor] = []
        self.needs: dict[Tensor, list[Range]] = defaultdict(list)
        self.offers: dict[Tensor, list[Range]] = defaultdict(list)

    def choose(self, graph: Graph, floating: Collection[Op]) -> Ranges:
        for tensor in graph.outputs.values():
            self.needs[tensor].append(EVERYTHING)
        for op in reversed(graph.ops):
            if op.kind in ("LOG", "RSQRT"):
                seen = self.statistics[op.operands[0]].seen
                if seen.low < NEAR_ZERO * seen.high:
                    self.tight.add(op.operands[0])
            results = [self.settle(tensor, op) for tensor in op.outputs if is_real(tensor)]
            result = hull(results) if results and op not in floating else None
            for position, source in enumerate(op.inputs):
                if source is None or not is_real(source):
                    continue
                self.needs[source].append(self.need(op, position, result) if result else EVERYTHING)
                if result and (op.kind in SHARING or op.kind == "CAST"):
                    self.offers[source].append(result)
        for tensor in self.statistics:
            if tensor not in self.covered:
                self.settle(tensor, None)
        return Ranges(self.covered, tuple(self.saturated))

    def own(self, tensor: Tensor) -> Range:
        """All that the tensor holds. One that was only ever zero or NaN gets a harmless range."""
        seen = self.statistics[tensor].seen.with_zero()
        if tensor.data is not None:
            return seen
        if seen.width == 0:
            return UNKNOWN
        wanted = self.preferred.get(tensor, seen)
        kept = wanted.clipped_to(seen)
        if tensor in self.tight and self.dtype == "int16":
            return kept
        return hull([wanted, Range(kept.low * self.headroom, kept.high * self.headroom)])

    def settle(self, tensor: Tensor, producer: Op | None) -> Range:
        own = self.own(tensor)
        needed = own.clipped_to(hull(self.needs[tensor] or [EVERYTHING])).with_zero()
        if producer is not None:
            needed = needed.clipped_to(
                Range(*CLAMPS.get(producer.kind, CLAMPS[producer.activation]))
            )
        if producer is not None and producer.kind == "RSQRT":
            # An operand below its own first step is zero, so no larger result can be computed.
            first_step = 2 * self.own(producer.operands[0]).high / self.half_steps
            if 0 < first_step < HUGE:
                needed = needed.clipped_to(Range(0.0, first_step**-0.5))
        if needed.reach >= HUGE:
            self.saturated.append(tensor)
            needed = needed.clipped_to(_just_past(self.statistics[tensor].ordinary, needed))
        chosen = needed if needed.width or tensor.data is not None else UNKNOWN
        if producer is None and tensor.data is None and own.width <= INPUT_COST * needed.width:
            chosen = own
        alone = len(self.needs[tensor]) == 1
        for offer in self.offers[tensor]:
            if offer.covers(chosen) and (alone or offer.width <= SHARING_COST * chosen.width):
                chosen = offer
        if self.statistics[tensor].is_whole and tensor.data is None:
            chosen = _exact_for_whole_numbers(chosen, self.dtype)
        self.covered[tensor] = chosen
        return chosen

    def need(self, op: Op, position: int, result: Range) -> Range:
        """Saturating the operand at these bounds leaves the op's result as it was."""
        if op.kind in ("GATHER", "GATHER_ND"):
            return EVERYTHING  # rows that no sample chose
        if op.kind in SELECTING or op.kind in NAMED_CLAMPS or op.kind == "CAST":
            return result
        match op.kind:
            case "ADD":
                other = self.own(op.operands[1 - position])
                return Range(result.low - other.high, result.high - other.low)
            case "SUB" if position == 0:
                other = self.own(op.operands[1])
                return Range(result.low + other.low, result.high + other.high)
            case "SUB":
                other = self.own(op.operands[0])
                return Range(other.low - result.high, other.high - result.low)
            case "MUL":
                return self.factor_that_counts(op, position, result)
            case "SOFTMAX":
                return self.logits_that_count(op)
            case "EXP" if result.high > 0:
                return Range(math.log(result.high / self.half_steps), math.log(result.high))
            case "LOGISTIC" | "TANH":
                reach = math.log(self.half_steps) / (2 if op.kind == "TANH" else 1)
                return Range(-reach, reach)
        return Range(FLAT_BELOW.get(op.kind, -math.inf), math.inf)

    def factor_that_counts(self, op: Op, position: int, result: Range) -> Range:
        """In `(1 - mask) * -1e9` the large factor saturates, and the mask stays exact."""
        factor, other = op.operands[position], op.operands[1 - position]
        mask, weight = sorted(op.operands, key=lambda each: self.statistics[each].seen.reach)
        seen = self.statistics[mask]
        is_mask = seen.is_whole and seen.seen.reach > 0 and mask.data is None and mask is not weight
        if not is_mask or self.statistics[weight].seen.reach <= result.reach:
            return _before_scaling(result, other)
        return EVERYTHING if factor is mask else Range(-result.reach, result.reach)

    def logits_that_count(self, op: Op) -> Range:
        """Deep enough that a whole row of saturated logits adds up to under half a step."""
        (logits,) = real_operands(op)
        peak, beta = self.statistics[logits].lowest_peak, op.options.get("beta", 1.0)
        if beta <= 0 or peak is None or math.isinf(peak):
            return EVERYTHING
        return Range(peak - math.log(self.half_steps * logits.shape[-1]) / beta, math.inf)


def _before_scaling(result: Range, factor: Tensor) -> Range:
    if factor.data is None or factor.size != 1 or not 0 < abs(factor.data.item()) < math.inf:
        return EVERYTHING
    low, high = sorted(end / factor.data.item() for end in (result.low, result.high))
    return Range(low, high)


def _exact_for_whole_numbers(values: Range, dtype: str) -> Range:
    """Widened so that one is a whole number of steps, if the type has that many."""
    low, high, limits = math.floor(values.low), math.ceil(values.high), np.iinfo(dtype)
    if dtype == "int16":
        steps = limits.max // max(-low, high, 1)
        if not steps or values.reach < 1:
            return values
        return Range(-limits.max / steps * (low < 0), limits.max / steps * (high > 0))
    levels = limits.max - limits.min
    steps = levels // max(high - low, 1)
    return Range(low, low + levels / steps) if steps and values.width >= 1 else values


def _just_past(ordinary: Range, needed: Range) -> Range:
    """The ordinary values, and a little more on each side where huge ones must stay apart."""
    ordinary = ordinary.with_zero()
    room = ordinary.width / 8 or 1.0
    return Range(
        ordinary.low - room * (needed.low <= -HUGE), ordinary.high + room * (needed.high >= HUGE)
    )
