"""Evens out the channels of activations, by moving a factor for each channel into the weights.

An activation has one scale, so a few loud channels leave the rest few steps. But

    relu(x @ A.T) @ B.T   ==   relu(x @ (A / s[:, None]).T) @ (B * s).T

for any s > 0. A *group* is the tensors that must share one s, because ops that work channel by
channel join them. Layers and products by a constant absorb s at a group's edge; any other op there
gets a MUL. Between two convolutions this is cross-layer equalization (Nagel et al., 2019), and
after a norm it is SmoothQuant (Xiao et al., 2022). Several s are tried for each group, and the
gradients say which disturbs the outputs least, counting the harm that it does to the weights.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import POOLS, WEIGHTED, bias_position, channel_axis, data_position
from lowering.quantize.grid import HUGE, WEIGHT_LIMIT
from lowering.quantize.observing.channels import Channels, observe_channels
from lowering.quantize.observing.parts import Part
from lowering.quantize.observing.samples import Samples

FEWEST_CHANNELS = 4
# With fewer values of each channel than this, its range is not known well enough.
FEWEST_VALUES = 16
# s is a channel's range to one of these powers, where all below one of these quantiles are alike.
POWERS, QUANTILES = (0.25, 0.5, 0.75, 1.0), (0.2, 0.5, 0.9)
# The share of a group's noise that must go, if no op is added, and if some are.
FREE_GAIN, COSTLY_GAIN = 0.1, 0.4
# An added op must also remove this share of the noise of all groups.
NOTICEABLE = 0.005
# A quiet channel that is turned up saturates on data in which it is loud. Each doubling of the
# factors is priced at this share of the least noise that an average group can have.
RISK = 0.7
# An estimate above this is no longer linear, or comes of a mask, and must not drown the others.
MOST_NOISE = 0.1
# Careful rounding leaves about this share of the weights' noise.
ROUNDING_GAIN = 0.4
SCALE_FREE = ("NONE", "RELU")


@frozen
class _Group:
    """`layers` read its tensors as data, and `edges` are the tensors that would need a MUL."""

    tensors: Sequence[Tensor]
    layers: Sequence[Op]
    edges: Sequence[Tensor]


def equalize(
    graph: Graph,
    samples: Samples,
    parts: Mapping[str, Sequence[Part]],
    dtypes: Sequence[str],
    fixed: Collection[Op],
) -> Graph:
    """`dtypes` are those that activations may get. The `fixed` ops stay the very same."""
    groups = [
        group
        for group in _groups(graph, fixed)
        if min(t.size // t.shape[-1] for t in group.tensors) * len(samples) >= FEWEST_VALUES
    ]
    watched = [t for group in groups for t in (*group.tensors, *(op.output for op in group.layers))]
    if not watched:
        return graph
    seen = observe_channels(graph, watched, samples, parts)
    estimates = [_Estimate(group, seen, dtypes) for group in groups]
    total = sum(min(estimate.before, MOST_NOISE) for estimate in estimates)
    risk = RISK * sum(min(estimate.least, MOST_NOISE) for estimate in estimates) / len(groups)
    factors: dict[Tensor, np.ndarray] = {}
    for group, estimate in zip(groups, estimates, strict=True):
        if (best := estimate.best_factors(total, risk)) is not None:
            factors |= dict.fromkeys(group.tensors, best)
    return _rescaled(graph, factors) if factors else graph


def _varying(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.operands if tensor.data is None]


def _keeps_channels(op: Op) -> bool:
    """Whether scaling a channel of its operands scales that channel of its result, and no other."""
    result, last = op.output, op.output.rank - 1
    if op.activation not in SCALE_FREE or any(
        t.shape[-1:] != result.shape[-1:] for t in _varying(op)
    ):
        return False
    match op.kind:
        case "SUM" | "MEAN" | "REDUCE_MAX":
            rank = op.operands[0].rank
            return all(axis % rank != rank - 1 for axis in op.integers(1))
        case "TRANSPOSE":
            return op.integers(1)[-1] == last
    resizes = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    return op.kind in ("ADD", "SUB", "RELU", "LEAKY_RELU", "RESHAPE", "PAD", *POOLS, *resizes)


def absorbs(op: Op, tensor: Tensor) -> bool:
    """Whether the op's constants can take a factor for each channel of this operand or result."""
    if len(_varying(op)) != 1 or (tensor is op.output and op.activation not in SCALE_FREE):
        return False
    if op.kind not in WEIGHTED:
        return op.kind == "MUL" and tensor.shape[-1:] == op.output.shape[-1:]
    is_data = _varying(op) == [op.operands[data_position(op)]]
    return is_data and (tensor is op.output or tensor.shape[-1] == op.operands[1].shape[-1])


def _groups(graph: Graph, fixed: Collection[Op]) -> Iterator[_Group]:
    producers, readers = graph.producers(), graph.consumers()
    # Weights that several ops share would have to be stored once for each.
    layers = [op for op in graph.ops if op.kind in WEIGHTED]
    fixed = [*fixed, *(op for op in layers if len(readers[op.operands[1]]) > 1)]
    excluded = {*graph.outputs.values(), *(t for op in fixed for t in (*op.operands, *op.outputs))}
    waiting = dict.fromkeys(
        tensor
        for tensor in graph.tensors()
        if tensor.data is None and tensor.dtype == "float32" and tensor.rank
        if tensor.shape[-1] >= FEWEST_CHANNELS and tensor.size
    )
    while waiting:
        tensors, edges, layers, absorbing = [next(iter(waiting))], [], [], False
        del waiting[tensors[0]]
        for tensor in tensors:
            makers = [producers[tensor]] if tensor in producers else []
            for op in dict.fromkeys([*makers, *readers[tensor]]):
                if _keeps_channels(op):
                    for other in (*_varying(op), op.output):
                        if waiting.pop(other, False) is None:
                            tensors.append(other)
                elif not absorbs(op, tensor):
                    edges.append(tensor)
                elif op.kind in WEIGHTED:
                    absorbing = True
                    layers += [op] * (tensor is not op.output)
        if absorbing and all(tensor in producers and tensor not in excluded for tensor in tensors):
            yield _Group(tensors, layers, list(dict.fromkeys(edges)))


class _Estimate:
    """The noise that a group's rounding adds to the outputs, for any factors."""

    def __init__(
        self, group: _Group, seen: Mapping[Tensor, Channels], dtypes: Sequence[str]
    ) -> None:
        self.group, self.seen = group, seen
        self.levels = 255 if "int8" in dtypes else 2**15
        # Where ops can be widened one by one, the MUL at an edge is a cheap one to widen.
        self.edge_share = 0.1 if len(dtypes) > 1 else 1.0
        self.largest = {
            op: np.abs(weights).reshape(len(weights), -1, weights.shape[-1]).max(axis=1)
            for op in group.layers
            if channel_axis(op) == 0 and (weights := np.asarray(op.operands[1].data)).size
        }
        self.unit = np.ones(group.tensors[0].shape[-1], np.float32)
        self.is_usable = all(seen[tensor].reach.max() < HUGE for tensor in group.tensors)
        self.at_edges = 0.0
        self.before = 0.0
        if self.is_usable:
            self.at_edges = sum(self.of_tensor(tensor, self.unit) for tensor in group.edges)
            self.before = self.noise(self.unit) - (1 - self.edge_share) * self.at_edges
        self.tried = [(self.noise(s), s) for s in self.candidates()]
        self.least = min([self.before, *(noise for noise, _ in self.tried)])

    def of_tensor(self, tensor: Tensor, s: np.ndarray) -> float:
        channels = self.seen[tensor]
        step = float((channels.highs / s).max() - (channels.lows / s).min()) / self.levels
        return step**2 / 12 * float(channels.weights @ np.square(s))

    def of_weights(self, op: Op, s: np.ndarray) -> float:
        steps = (self.largest[op] * s).max(axis=1) / WEIGHT_LIMIT
        taps = op.operands[1].size // self.largest[op].size
        power = taps * float(self.seen[op.operands[data_position(op)]].powers @ s**-2)
        return ROUNDING_GAIN * power * float(self.seen[op.output].weights @ np.square(steps)) / 12

    def noise(self, s: np.ndarray) -> float:
        rounded = sum(self.of_tensor(tensor, s) for tensor in self.group.tensors)
        return rounded + sum(self.of_weights(op, s) for op in self.largest)

    def candidates(self) -> list[np.ndarray]:
        if not 0 < self.before < np.inf:
            return []
        # Each tensor has a say in the channels' ranges by the noise that it makes.
        squares = sum(
            self.of_tensor(tensor, self.unit) * np.square(reach / reach.max(), dtype=np.float64)
            for tensor in self.group.tensors
            if (reach := self.seen[tensor].reach).any()
        )
        if not np.any(squares):
            return []
        ranges = np.sqrt(squares / np.max(squares))
        floors = np.quantile(ranges[ranges > 0], QUANTILES)
        return [np.maximum(ranges / floor, 1) ** power for floor in floors for power in POWERS]

    def best_factors(self, total: float, risk: float) -> np.ndarray | None:
        if not self.tried:
            return None
        costs = ((noise + risk * np.log2(s.max()), s) for noise, s in self.tried)
        after, best = min(costs, key=lambda pair: pair[0])
        gain = self.before - after - self.edge_share * self.at_edges
        least = max(COSTLY_GAIN * self.before, NOTICEABLE * total)
        is_worth_it = gain > (least if self.group.edges else FREE_GAIN * self.before)
        return best.astype(np.float32) if is_worth_it else None


def _rescaled(graph: Graph, factors: Mapping[Tensor, np.ndarray]) -> Graph:
    """Each tensor in `factors` now holds its old values divided by them."""
    ops: list[Op] = []
    restored: dict[Tensor, Tensor] = {}

    def multiply(op: Op, source: Tensor, s: np.ndarray, result: Tensor) -> Op:
        return Op("MUL", (source, Tensor(s.shape, "float32", s)), (result,), {}, op.spans, op.steps)

    for op in graph.ops:
        if factors.keys().isdisjoint((*op.operands, *op.outputs)):
            ops.append(op)
        elif _keeps_channels(op):
            is_sum = op.kind in ("ADD", "SUB")
            terms = {
                t: _times(t, 1 / factors[op.output])
                for t in op.operands
                if is_sum and t.data is not None
            }
            ops.append(replace(op, inputs=op.inputs_through(terms)))
        else:
            new, after = op, []
            for tensor in dict.fromkeys(t for t in (*op.operands, *op.outputs) if t in factors):
                if absorbs(op, tensor):
                    new = absorbed(new, factors[tensor], is_result=tensor is op.output)
                elif tensor in op.outputs:
                    plain = Tensor(tensor.shape, tensor.dtype)
                    new = replace(
                        new, outputs=tuple(plain if t is tensor else t for t in new.outputs)
                    )
                    after.append(multiply(op, plain, 1 / factors[tensor], tensor))
                else:
                    if tensor not in restored:
                        restored[tensor] = Tensor(tensor.shape, tensor.dtype)
                        ops.append(multiply(op, tensor, factors[tensor], restored[tensor]))
                    new = replace(new, inputs=new.inputs_through({tensor: restored[tensor]}))
            ops += [new, *after]
    return replace(graph, ops=tuple(ops))


def absorbed(op: Op, s: np.ndarray, *, is_result: bool) -> Op:
    inputs = list(op.inputs)
    factors = {1: s}
    if op.kind == "MUL":
        factors = {int(op.operands[0].data is None): 1 / s if is_result else s}
    elif is_result:
        rank = op.operands[1].rank
        factors = {
            1: 1 / s.reshape(-1, *[1] * (rank - 1 - channel_axis(op))),
            bias_position(op): 1 / s,
        }
    for position, factor in factors.items():
        if position < len(inputs) and (constant := inputs[position]) is not None:
            inputs[position] = _times(constant, factor)
    return replace(op, inputs=tuple(inputs))


def _times(constant: Tensor, factors: np.ndarray) -> Tensor:
    data = np.asarray(constant.data) * factors
    return replace(constant, shape=data.shape, data=data)
