"""`int8` and `int16x8`: rewrite, calibrate, choose ranges, convert."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from lowering.graph.edit import substitute
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import WEIGHTED, data_position
from lowering.quantize.grid import Range, hull, is_real
from lowering.quantize.integers.converter import Plan, to_integers
from lowering.quantize.integers.operators import SELECTING, bias_of, touches_reals, why_float
from lowering.quantize.integers.ranges import Ranges, choose_ranges
from lowering.quantize.integers.rewrites import rewrite_for_integers
from lowering.quantize.observing.clipping import clipped_range
from lowering.quantize.observing.samples import Feeds
from lowering.quantize.observing.statistics import Statistics, histograms, observe
from lowering.quantize.packed import unpacked_constants
from lowering.quantize.settings import Method, Settings


@dataclass(frozen=True, slots=True)
class Conversion:
    """`twins` maps each tensor of the float graph `source` to the one that holds it in `graph`."""

    source: Graph
    graph: Graph
    twins: Mapping[Tensor, Tensor]
    diagnostics: tuple[Diagnostic, ...]


def calibrate_and_convert(
    graph: Graph, settings: Settings, samples: Iterable[Feeds], kept: Collection[Op]
) -> Conversion:
    dtype = "int8" if settings.precision == "int8" else "int16"
    graph = substitute(graph, unpacked_constants(graph), kept)
    graph = rewrite_for_integers(graph, dtype, samples, kept)
    islands = {
        op: reason
        for op in graph.ops
        if op not in kept and touches_reals(op) and (reason := why_float(op))
    }
    floating = {*kept, *islands}
    linear = [op for op in graph.ops if op.kind in WEIGHTED and op not in floating]
    _require_finite_weights(linear)
    averaged = [op.operands[data_position(op)] for op in linear]
    statistics = observe(graph, filter(is_real, graph.tensors()), samples, averaged)
    states = _states(graph, floating)
    for after, before in states.items():
        both = hull([statistics[before].seen, statistics[after].seen])
        statistics[before].seen = statistics[after].seen = both
    ranges = choose_ranges(graph, statistics, dtype, floating, {})
    if settings.method != "minmax":
        clipped = _clipped(graph, statistics, ranges, samples, settings.method, dtype)
        ranges = choose_ranges(graph, statistics, dtype, floating, clipped)
    ports = {*graph.inputs.values(), *graph.outputs.values()}
    if not settings.float_io:
        ports &= {tensor for op in kept for tensor in (*op.operands, *op.outputs)}
    plan = Plan(dtype, ranges.covered, statistics, floating, ports, states)
    converted, twins = to_integers(graph, plan)
    diagnostics = (*_doubts(graph, statistics, ranges), *_island_warnings(islands))
    return Conversion(graph, converted, twins, diagnostics)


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
    ranges: Ranges,
    samples: Iterable[Feeds],
    method: Method,
    dtype: str,
) -> dict[Tensor, Range]:
    """An end that the consumers' needs have set is left to them: a mask must keep its distance."""
    seen = {t: each.seen.with_zero() for t, each in statistics.items() if t.data is None}
    bounds = {t: within for t in seen if (within := seen[t].clipped_to(ranges.covered[t])).width}
    clipped = {}
    for tensor, histogram in histograms(graph, bounds, samples).items():
        found = clipped_range(histogram, method, dtype)
        clipped[tensor] = Range(
            found.low if bounds[tensor].low == seen[tensor].low else -math.inf,
            found.high if bounds[tensor].high == seen[tensor].high else math.inf,
        )
    return clipped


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
