"""The stage: fit a graph to the devices, and say what runs where."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.devices import advice
from lowering.devices.half.ranges import within_half
from lowering.devices.placement import Placement, place
from lowering.devices.profile import Profile
from lowering.devices.rewrites.byte_ports import with_quantized_bytes
from lowering.devices.rewrites.composites import COMPOSITE, absorb_gain_or_bias, join_norm
from lowering.devices.rewrites.driver import rewrite
from lowering.devices.rewrites.tidying import rebuilt
from lowering.devices.targets import Targets
from lowering.graph.ir import Graph, Op


@frozen
class Fitted:
    """A graph that `is_narrowed` equals the old one only on values in the range of f16."""

    placement: Placement
    notes: tuple[Diagnostic, ...]
    is_narrowed: bool = False


def fit(graph: Graph, targets: Targets, bounds: Mapping[str, int] | None = None) -> Fitted:
    """Raises Unsupported if an op has no device, or is off an NPU that is required."""
    profiles, notes = targets.available(), []
    if not any(profile.supports("CAST", "uint8") for profile in profiles):
        graph = with_quantized_bytes(graph)
    if profiles and profiles[0].kind != "cpu" and profiles[0].supports(COMPOSITE, "float32"):
        graph = rebuilt(graph, [join_norm, absorb_gain_or_bias])
    if half := next((profile for profile in profiles if profile.is_half), None):
        narrow = _within_half(graph, bounds or {})
        notes = list(_half_notes(graph, narrow, half))
        graph = narrow
    is_narrowed = bool(notes) or bool(half and any(op.kind == COMPOSITE for op in graph.ops))
    graph, rewrites = rewrite(graph, targets)
    return Fitted(accepted(place(graph, targets)), (*notes, *rewrites), is_narrowed)


def accepted(placement: Placement) -> Placement:
    if placement.failed or placement.faulty:
        raise advice.refusal(placement)
    return placement


def remarks(placement: Placement) -> tuple[Diagnostic, ...]:
    return (*advice.remarks(placement), Diagnostic("info", advice.summary(placement)))


def _within_half(graph: Graph, bounds: Mapping[str, int]) -> Graph:
    def inside(op: Op) -> Op:
        inner = within_half(op.options["decomposition"], {})
        return replace(op, options={**op.options, "decomposition": inner})

    ops = tuple(inside(op) if op.kind == COMPOSITE else op for op in graph.ops)
    return within_half(replace(graph, ops=ops), bounds)


def _half_notes(before: Graph, after: Graph, device: Profile) -> Iterator[Diagnostic]:
    """One for each source line that has other ops than it had."""
    kept = {op.output for op in before.ops}
    new = [op for op in after.ops if op.output not in kept and op.kind != "RESHAPE"]
    for span in dict.fromkeys(op.span for op in new):
        yield Diagnostic("info", f"rearranged to stay in the range of f16, for {device.name}", span)
