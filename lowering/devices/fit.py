"""The stage: fit a graph to the devices, and say what runs where."""

from __future__ import annotations

from dataclasses import dataclass

from grammar.diagnostics import Diagnostic
from lowering.devices import advice
from lowering.devices.placement import Placement, place
from lowering.devices.rewrites.driver import rewrite
from lowering.devices.targets import Targets
from lowering.graph.ir import Graph
from lowering.misses import Miss


@dataclass(frozen=True, slots=True)
class Fitted:
    graph: Graph
    placement: Placement
    diagnostics: tuple[Diagnostic, ...]
    misses: tuple[Miss, ...]


def fit(graph: Graph, targets: Targets) -> Fitted:
    """Raises Unsupported if an op has no device, or is off an NPU that is required."""
    graph, notes = rewrite(graph, targets)
    placement = place(graph, targets)
    if placement.failed:
        raise advice.refusal(placement)
    summary = Diagnostic("info", advice.summary(placement))
    diagnostics = (*notes, *advice.remarks(placement), summary)
    return Fitted(graph, placement, diagnostics, advice.misses(placement))
