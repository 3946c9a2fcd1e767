"""How much an error in each tensor would disturb the outputs.

A random vector of signs, divided by the root of an output's energy, is propagated backwards. If
that gives a tensor the gradient g, then an error e in it adds (g · e)², on average, to the output's
noise-to-signal ratio. So one backward pass prices every possible error of every tensor, and
an element that cannot reach an output, such as a padding token's, costs nothing.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import PRODUCTS, WEIGHTED, channel_axis
from lowering.quantize.grid import HUGE, is_real
from lowering.quantize.observing.gradients import SLOPES, before_activation, pull_back
from lowering.quantize.observing.parts import Part
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.statistics import Values, energy

FEWEST_SAMPLES, MOST_SAMPLES = 4, 32
REMEMBERED_SAMPLES = 15
# An NPU does about this many multiply-adds in the time that it takes to move a byte.
MULTIPLY_ADDS_PER_BYTE = 16


@frozen
class Gradient:
    """That of `tensor` by way of one `reader`, or by all ways if that is None."""

    tensor: Tensor
    reader: Op | None
    values: np.ndarray


def multiply_adds(op: Op) -> int:
    if op.kind not in PRODUCTS and op.kind not in WEIGHTED:
        return 0
    weights = op.operands[1]
    if op.kind == "BATCH_MATMUL":
        return op.output.size * weights.shape[-1 if op.options.get("adj_y") else -2]
    if op.kind == "TRANSPOSE_CONV":
        return op.operands[2].size * weights.size // weights.shape[3]
    return op.output.size * weights.size // max(weights.shape[channel_axis(op)], 1)


def work(graph: Graph) -> int:
    """Roughly what one run costs, in multiply-adds."""
    return sum(multiply_adds(op) + MULTIPLY_ADDS_PER_BYTE * op.output.size for op in graph.ops)


def affordable(graph: Graph, samples: Samples, budget: float) -> Samples:
    """As many samples as this much `work` pays for, within limits."""
    return samples.at_most(
        min(max(int(budget / max(work(graph), 1)), FEWEST_SAMPLES), MOST_SAMPLES)
    )


class Prober:
    """Each of an output's `parts` counts as an output of its own.

    `with_constants` also gives the gradients of the constant operands of element-wise ops.
    """

    def __init__(
        self, graph: Graph, parts: Mapping[str, Sequence[Part]], *, with_constants: bool = False
    ) -> None:
        self._graph, self._with_constants = graph, with_constants
        self._parts = {graph.outputs[key]: found for key, found in parts.items()}
        self._constants = {
            tensor: np.asarray(tensor.data) for tensor in graph.tensors() if tensor.data is not None
        }
        self._random = np.random.default_rng(0)
        self._energies: dict[object, deque[float]] = defaultdict(
            lambda: deque(maxlen=REMEMBERED_SAMPLES)
        )

    def gradients(self, values: Values) -> Iterator[Gradient]:
        """For one sample, from the outputs backwards. `values` has every computed tensor."""
        known = {t: x.astype(np.float32) if t.dtype == "float16" else x for t, x in values.items()}
        known |= self._constants
        totals = {
            tensor: self._probe(tensor, known[tensor])
            for tensor in dict.fromkeys(self._graph.outputs.values())
            if _varies(tensor)
        }
        for op in reversed(self._graph.ops):
            own = {t: totals.pop(t) for t in op.outputs if t in totals}
            yield from (Gradient(tensor, None, gradient) for tensor, gradient in own.items())
            for source, gradient in self._operand_gradients(op, own, known):
                totals[source] = totals[source] + gradient if source in totals else gradient
                yield Gradient(source, op, gradient)
        yield from (Gradient(tensor, None, gradient) for tensor, gradient in totals.items())

    def _operand_gradients(
        self, op: Op, own: Values, known: Values
    ) -> list[tuple[Tensor, np.ndarray]]:
        is_wanted = is_real if self._with_constants and op.kind in SLOPES else _varies
        sources = [(at, t) for at, t in enumerate(op.inputs) if t is not None and is_wanted(t)]
        if not sources:
            return []
        results = [known[tensor] for tensor in op.outputs]
        operands = [None if tensor is None else known[tensor] for tensor in op.inputs]
        gradients = [
            before_activation(op, own[t], known[t]) if t in own else np.zeros(t.shape, np.float32)
            for t in op.outputs
        ]
        found: Values = {}
        with np.errstate(all="ignore"):
            for position, source in sources:
                gradient = pull_back(op, position, gradients, results, operands)
                if gradient is None:  # as before an argmax: the operand itself must be right
                    gradient = self._probe(source, known[source])
                elif not math.isfinite(np.vdot(gradient, gradient)):
                    gradient = np.where(np.abs(gradient) < HUGE**0.5, gradient, np.float32(0))
                found[source] = found[source] + gradient if source in found else gradient
        return list(found.items())

    def _probe(self, tensor: Tensor, values: np.ndarray) -> np.ndarray:
        """A sample that happens to be nearly silent is weighed as a typical one."""
        signal = np.where(np.abs(values) < HUGE, values, np.float32(0))
        signs = self._random.integers(0, 2, tensor.shape, np.int8) * 2 - 1
        probe = np.zeros(tensor.shape, np.float32)
        for part in self._parts.get(tensor) or [Part.whole(tensor.size)]:
            recent = self._energies[tensor, part]
            recent.append(energy(part.of(signal)))
            if level := max(recent[-1], statistics.median(recent)):
                probe += part.mask().reshape(tensor.shape) * signs * np.float32(level**-0.5)
        return probe


def _varies(tensor: Tensor) -> bool:
    return is_real(tensor) and tensor.data is None
