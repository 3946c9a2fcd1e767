"""Compares a profile with the compiler or runtime that it describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grammar.diagnostics import CompileError
from lowering.devices.op_context import Survey
from lowering.devices.probes import Probe, probe_graph, probes
from lowering.devices.profile import Decline, Profile
from lowering.emit import DEFAULT_SIGNATURE, read, serialize, tensor_names
from lowering.graph.ir import Graph
from lowering.runtimes.backends import BACKENDS

TAKEN, DECLINED, FAILED = "takes it", "declines it", "fails the model"


@dataclass(frozen=True, slots=True)
class Drift:
    probe: str
    claimed: str
    found: str


@dataclass(frozen=True, slots=True)
class Checked:
    """`unprobed` are ops that the profile names and that no probe covers."""

    taken: int
    declined: int
    drift: tuple[Drift, ...]
    unprobed: tuple[str, ...]


def check_profile(
    profile: Profile, host: Profile, candidates: Sequence[Probe] | None = None
) -> Checked:
    """An accelerator is asked only about ops that `host` can run: no model has the others."""
    # If the plainest model fails, the tool is at fault, and that must not pass for drift.
    ops_taken(probe_graph(probes()[:1]), profile)
    asked = list(probes() if candidates is None else candidates)
    if profile.kind != "cpu":
        asked = [probe for probe in asked if _decline(host, probe) is None]
    claims = {probe: _claim(profile, probe) for probe in asked}
    found: dict[Probe, str] = {}
    # Probes share one model, but for those that should fail it.
    batches = [[probe] for probe in asked if claims[probe] == FAILED]
    for batch in ([probe for probe in asked if claims[probe] != FAILED], *batches):
        found.update(zip(batch, _ask(profile, batch), strict=True))
    drift = tuple(Drift(p.label, claims[p], found[p]) for p in asked if claims[p] != found[p])
    taken = sum(claim == TAKEN for claim in claims.values())
    named = {kind for entry in profile.support for kind in entry.scope.ops or ()}
    unprobed = sorted(named - {probe.op.kind for probe in asked})
    return Checked(taken, len(asked) - taken, drift, tuple(unprobed))


def _decline(profile: Profile, probe: Probe) -> Decline | None:
    return profile.decline(Survey().visit(probe.op))


def _claim(profile: Profile, probe: Probe) -> str:
    if (decline := _decline(profile, probe)) is None:
        return TAKEN
    return FAILED if decline.fatal or profile.kind == "cpu" else DECLINED


def _ask(profile: Profile, batch: Sequence[Probe]) -> list[str]:
    """Halves a batch that fails, down to the probes at fault."""
    if not batch:
        return []
    graph = probe_graph(batch)
    try:
        taken = dict(zip(graph.ops, ops_taken(graph, profile), strict=True))
    except CompileError:
        if len(batch) == 1:
            return [FAILED]
        middle = len(batch) // 2
        return _ask(profile, batch[:middle]) + _ask(profile, batch[middle:])
    return [TAKEN if taken[probe.op] else DECLINED for probe in batch]


def ops_taken(graph: Graph, profile: Profile) -> list[bool]:
    """An op is left to the CPU if a compiled model has one of its kind and its result's name."""
    feeds = {key: np.ones(tensor.shape, tensor.dtype) for key, tensor in graph.inputs.items()}
    attempt = BACKENDS[profile.tool]
    outcome = attempt(profile.tool_config, serialize(graph), {DEFAULT_SIGNATURE: feeds})
    ops, names = read(outcome.compiled).graph.ops if outcome.compiled else (), tensor_names(graph)
    left = {(op.kind, tensor.name) for op in ops for tensor in op.outputs}
    return [all((op.kind, names[t]) not in left for t in op.outputs) for op in graph.ops]
