"""`int8` and `int16x8`: rewrite, equalize, observe the samples, and choose ranges."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from lowering.graph.edit import substitute
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import VIEWS, WEIGHTED, data_position
from lowering.quantize.grid import Range, hull, is_real
from lowering.quantize.integers.converter import Calibration
from lowering.quantize.integers.equalizing import equalize
from lowering.quantize.integers.linear import Rounder
from lowering.quantize.integers.operators import SELECTING, bias_of, touches_reals, why_float
from lowering.quantize.integers.ranges import Ranges, choose_ranges
from lowering.quantize.integers.rewrites import rewrite_for_integers
from lowering.quantize.observing.clipping import Histogram, clipped_range
from lowering.quantize.observing.moments import MomentCollector
from lowering.quantize.observing.parts import Part
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.sensitivity import Prober, affordable
from lowering.quantize.observing.statistics import Statistics, initial_statistics, trace
from lowering.quantize.observing.tails import OUTPUT_CAUTION, Tails, least_harmful
from lowering.quantize.packed import unpacked_constants
from lowering.quantize.settings import Method, Settings

# The work that gradients may take, in multiply-adds of forward runs.
GRADIENT_WORK = 1.6e10
# An input's sample that is this many times its range is worth a warning.
FAR_OUTSIDE = 3.0


def calibrate(
    graph: Graph,
    settings: Settings,
    samples: Samples,
    kept: Collection[Op],
    parts: Mapping[str, Sequence[Part]],
) -> tuple[Calibration, tuple[Diagnostic, ...]]:
    dtypes = ["int8", "int16"] if settings.precision == "int8" else ["int16", "int8"]
    dtypes = dtypes if settings.is_mixed else dtypes[:1]
    graph = substitute(graph, unpacked_constants(graph), kept)
    graph = rewrite_for_integers(graph, dtypes, samples, kept)
    islands = {
        op: reason
        for op in graph.ops
        if op not in kept and touches_reals(op) and (reason := why_float(op))
    }
    floating = {*kept, *islands}
    _require_finite_weights(_layers(graph, floating))
    graph = equalize(graph, samples, parts, dtypes, floating)
    layers = _layers(graph, floating)
    collector = MomentCollector(
        (op for op in layers if op.operands[1].data is not None), len(samples)
    )
    prober = Prober(graph, parts) if settings.method == "auto" else None
    statistics, tails = _observed(graph, samples, layers, collector, prober)
    states = _states(graph, floating)
    for after, before in states.items():
        both = hull([statistics[before].seen, statistics[after].seen])
        statistics[before].seen = statistics[after].seen = both
        statistics[before].is_whole &= statistics[after].is_whole
        tails.pop(before, None)  # what it must hold later is no outlier now
    ranges = {}
    for dtype in dtypes:
        needed = choose_ranges(graph, statistics, dtype, floating, {}).covered
        if settings.method in ("auto", "minmax"):
            preferred = {t: least_harmful(tails[t], statistics[t], needed[t], dtype) for t in tails}
        else:
            preferred = _clipped(graph, statistics, needed, samples, settings.method, dtype)
        ranges[dtype] = choose_ranges(graph, statistics, dtype, floating, preferred)
        if dtype == dtypes[0]:
            outliers = _outlier_warnings(graph, statistics, preferred, settings.method)
    ports = {*graph.inputs.values(), *graph.outputs.values()}
    if not settings.float_io:
        ports &= {tensor for op in kept for tensor in (*op.operands, *op.outputs)}
    covered = {dtype: each.covered for dtype, each in ranges.items()}
    rounder = Rounder(collector.moments)
    calibration = Calibration(
        graph, dtypes[0], covered, statistics, rounder, floating, ports, states
    )
    doubts = _doubts(graph, statistics, ranges[dtypes[0]])
    return calibration, (*doubts, *outliers, *_island_warnings(islands))


def _layers(graph: Graph, floating: Collection[Op]) -> list[Op]:
    return [op for op in graph.ops if op.kind in WEIGHTED and op not in floating]


def _observed(
    graph: Graph,
    samples: Samples,
    layers: Iterable[Op],
    collector: MomentCollector,
    prober: Prober | None,
) -> tuple[dict[Tensor, Statistics], dict[Tensor, Tails]]:
    """One pass over the samples. Some of them also go backwards, if there is a `prober`."""
    statistics = initial_statistics(filter(is_real, graph.tensors()))
    for tensor in (op.operands[data_position(op)] for op in layers):
        if tensor.data is None:
            statistics[tensor].total = np.zeros(tensor.shape or (1,), np.float32)
    for op in graph.ops:
        if op.kind == "SOFTMAX":
            statistics[op.operands[0]].lowest_peak = math.inf
    varying = [tensor for tensor in statistics if tensor.data is None]
    tails = {tensor: Tails() for tensor in varying if prober and tensor.size}
    for tensor in tails.keys() & graph.outputs.values():
        tails[tensor].caution = OUTPUT_CAUTION
    views = {op.output: op.operands[0] for op in graph.ops if op.kind in VIEWS}
    for view, source in views.items():
        if view in tails and source in tails:
            tails[source].caution = max(tails[source].caution, tails[view].caution)
            tails[view] = tails[source]
    probed = affordable(graph, samples, GRADIENT_WORK).numbers
    for number, values in zip(samples.numbers, trace(graph, graph.tensors(), samples), strict=True):
        for tensor in varying:
            statistics[tensor].add(values[tensor])
        collector.add(values)
        for each in prober.gradients(values) if prober and number in probed else ():
            if each.reader is None and each.tensor in tails and each.tensor not in views:
                tails[each.tensor].add(values[each.tensor], each.values)
    return statistics, tails


def _states(graph: Graph, floating: Collection[Op]) -> dict[Tensor, Tensor]:
    """Each output that keeps elements of the input of its name, as a cache does, and that input."""
    states = {}
    for key, before in graph.inputs.items():
        if key in graph.outputs and is_real(before):
            carriers = {before}
            for op in graph.ops:
                if op.kind in SELECTING and op not in floating and carriers & set(op.operands):
                    carriers.update(op.outputs)
            if graph.outputs[key] in carriers:
                states[graph.outputs[key]] = before
    return states


def _clipped(
    graph: Graph,
    statistics: Mapping[Tensor, Statistics],
    needed: Mapping[Tensor, Range],
    samples: Samples,
    method: Method,
    dtype: str,
) -> dict[Tensor, Range]:
    """An end that the consumers' needs have set is left to them: a mask must keep its distance."""
    seen = {t: each.seen.with_zero() for t, each in statistics.items() if t.data is None}
    histograms = {
        t: Histogram(bounds) for t in seen if (bounds := seen[t].clipped_to(needed[t])).width
    }
    for values in trace(graph, histograms, samples):
        for tensor, value in values.items():
            histograms[tensor].add(value)
    clipped = {}
    for tensor, histogram in histograms.items():
        found, whole = clipped_range(histogram, method, dtype), seen[tensor]
        clipped[tensor] = Range(
            found.low if histogram.bounds.low == whole.low else whole.low,
            found.high if histogram.bounds.high == whole.high else whole.high,
        )
    return clipped


def _outlier_warnings(
    graph: Graph,
    statistics: Mapping[Tensor, Statistics],
    preferred: Mapping[Tensor, Range],
    method: Method,
) -> list[Diagnostic]:
    """The other methods are asked to saturate, so only the default must say that it does."""
    return [
        Diagnostic(
            "warning",
            f"a few calibration samples of `{key}` reach {seen:.3g}, far past the rest, "
            f"and will saturate at {preferred[tensor].reach:.3g}",
            help="if they matter, use --precision int16x8 or --calibration-method minmax",
        )
        for key, tensor in graph.inputs.items()
        if method == "auto" and tensor in preferred
        if (seen := statistics[tensor].seen.reach) > FAR_OUTSIDE * preferred[tensor].reach
    ]


def _require_finite_weights(linear: Iterable[Op]) -> None:
    for op in linear:
        for tensor in (op.operands[1], bias_of(op)):
            if tensor and tensor.data is not None and not np.isfinite(tensor.data).all():
                name = f" `{tensor.name}`" if tensor.name else ""
                raise BadInput(f"the weights{name} of this {op.kind} hold NaN or infinity", op.span)


def _doubts(
    graph: Graph, statistics: Mapping[Tensor, Statistics], ranges: Ranges
) -> Iterator[Diagnostic]:
    """Where a range does not come from the samples alone."""
    for key, tensor in graph.inputs.items():
        if is_real(tensor) and tensor.size > 1 and (seen := statistics[tensor].seen).width == 0:
            covered = ranges.covered[tensor]
            yield Diagnostic(
                "warning",
                f"every calibration value of `{key}` is {seen.low:g}, so its scale covers only "
                f"{covered.low:g} to {covered.high:g}",
                help="calibrate on samples like the data that the model will see",
            )
    producers = graph.producers()
    for key, tensor in graph.outputs.items():
        if is_real(tensor) and statistics[tensor].seen.width < 0:
            raise BadInput(
                f"the output `{key}` is NaN on every calibration sample",
                producers[tensor].span if tensor in producers else None,
                help="give samples inside the kernel's domain",
            )
    first = next((producers[t] for t in reversed(ranges.saturated) if t in producers), None)
    if first is not None:
        yield Diagnostic(
            "warning",
            f"the result of this {first.kind} has infinite or huge values, which integers cannot "
            "hold: they saturate just past its other values",
            first.span,
        )


def _island_warnings(islands: Mapping[Op, str]) -> Iterator[Diagnostic]:
    places = Counter((op.kind, op.span, reason) for op, reason in islands.items())
    for (kind, span, reason), count in places.items():
        times = f" ({count} times)" if count > 1 else ""
        yield Diagnostic(
            "warning",
            f"float island: {kind}{times} stays in float, because {reason}",
            span,
            help="an integer-only NPU leaves it to the CPU; compute it outside the model, "
            "or accept it with --keep-float",
        )
