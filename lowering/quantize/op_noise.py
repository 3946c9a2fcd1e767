"""Where a quantized model's noise comes from, op by op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from grammar.diagnostics import Span
from grammar.frozen import frozen
from lowering.graph.ir import Op, Tensor
from lowering.quantize.figures import EXACT_DECIBELS, decibels, decoded, encoded, signal_and_error
from lowering.quantize.grid import Grid, is_real
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.sensitivity import Prober, affordable
from lowering.quantize.observing.statistics import Values, energy, probed, trace
from lowering.quantize.stage import Quantized

# The work that this may take, in multiply-adds of forward runs.
WORK = 8e9


@frozen
class OpAccuracy:
    """`decibels` is the ratio at the op's result, with the noise of all that came before it.

    `share` is the part of the outputs' noise that the op itself adds.
    """

    kind: str
    span: Span | None
    steps: tuple[int, ...]
    decibels: float
    share: float
    result: Tensor

    def __str__(self) -> str:
        place = f" ({self.span.file}:{self.span.line})" if self.span else ""
        return f"{self.decibels:6.1f} dB after {self.kind}{place}, {self.share:.0%} of the noise"


def op_accuracies(quantized: Quantized, samples: Samples) -> tuple[OpAccuracy, ...]:
    """In running order. Values that a grid gives up on purpose, such as masks, do not count."""
    source, graph = quantized.source, quantized.graph
    computed = graph.producers()
    twins: dict[Op, Tensor] = {
        op: twin
        for op in source.ops
        if is_real(op.output)
        and op.kind != "DEQUANTIZE"
        and (twin := quantized.twins.get(op.output, op.output)) in computed
    }
    # Gradients would widen all of a weight-only model's packed weights.
    prober = Prober(source, quantized.parts) if quantized.settings.needs_calibration else None
    samples = affordable(source, samples, WORK)
    sums = {op: np.zeros(2) for op in twins}
    added = dict.fromkeys(twins, 0.0)
    exact = trace(source, source.tensors() if prober else (op.output for op in twins), samples)
    with probed(graph, twins.values()) as run:
        for expected, feeds in zip(exact, samples, strict=True):
            actual, errors = run(encoded(feeds, graph)), {}
            for op, twin in twins.items():
                wanted, got = expected[op.output], decoded(actual[twin], op.output, twin)
                errors[op.output] = signal_and_error(wanted, got)[1]
                if not is_real(twin):
                    span = Grid.of(twin).extent
                    wanted = np.clip(wanted, span.low, span.high)
                sums[op] += [energy(each) for each in signal_and_error(wanted, got)]
            for op, effect in _own_effects(prober, expected, errors, twins) if prober else ():
                added[op] += effect**2
    ratios = {op.output: decibels(*sums[op]) for op in twins}
    if prober is None:
        added = {op: _growth(op, ratios) for op in twins}
    total = sum(added.values()) or 1.0
    return tuple(
        OpAccuracy(op.kind, op.span, op.steps, ratios[op.output], round(added[op] / total, 4), twin)
        for op, twin in twins.items()
    )


def _own_effects(
    prober: Prober, values: Values, errors: Values, ops: dict[Op, Tensor]
) -> list[tuple[Op, float]]:
    """What the error in an op's result does to the outputs, less what its operands' errors do."""
    effects: dict[Tensor, float] = defaultdict(float)
    for each in prober.gradients(values):
        if each.tensor in errors:
            effect = float(np.nan_to_num(np.vdot(each.values, errors[each.tensor])))
            effects[each.reader.output if each.reader else each.tensor] += (
                -effect if each.reader else effect
            )
    return [(op, effects[op.output]) for op in ops]


def _growth(op: Op, ratios: dict[Tensor, float]) -> float:
    """How much the relative noise grows across the op."""
    before = min(ratios.get(tensor, EXACT_DECIBELS) for tensor in op.operands)
    return max(10 ** (-ratios[op.output] / 10) - 10 ** (-before / 10), 0.0)


def culprit(ops: Sequence[OpAccuracy]) -> OpAccuracy | None:
    """The first op with a large share: after a gross error, later ones only seem to add more."""
    most = max((op.share for op in ops), default=0.0)
    return next((op for op in ops if op.share >= most / 2), None)
