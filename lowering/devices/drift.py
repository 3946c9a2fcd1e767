"""Compares a profile with the compiler or runtime that it describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grammar.diagnostics import CompileError
from lowering.devices.op_context import Survey
from lowering.devices.probes import Probe, probe_graph, probes
from lowering.devices.profile import Decline, Profile
from lowering.emit import tensor_names
from lowering.graph.ir import Graph

Judge = Callable[[Graph], Sequence[bool]]
"""Says for each op whether the real device takes it. Raises CompileError if it fails the model."""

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
    profile: Profile, host: Profile, judge: Judge, candidates: Sequence[Probe] | None = None
) -> Checked:
    """An accelerator is asked only about ops that `host` can run: no model has the others."""
    asked = list(probes() if candidates is None else candidates)
    if profile.kind != "cpu":
        asked = [probe for probe in asked if _decline(host, probe) is None]
    claims = {probe: _claim(profile, probe) for probe in asked}
    found: dict[Probe, str] = {}
    # Probes share one model, but for those that should fail it.
    batches = [[probe] for probe in asked if claims[probe] == FAILED]
    for batch in ([probe for probe in asked if claims[probe] != FAILED], *batches):
        found.update(zip(batch, _ask(judge, batch), strict=True))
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


def _ask(judge: Judge, batch: Sequence[Probe]) -> list[str]:
    """Halves a batch that fails, down to the probes at fault."""
    if not batch:
        return []
    graph = probe_graph(batch)
    try:
        taken = dict(zip(graph.ops, judge(graph), strict=True))
    except CompileError:
        if len(batch) == 1:
            return [FAILED]
        middle = len(batch) // 2
        return _ask(judge, batch[:middle]) + _ask(judge, batch[middle:])
    return [TAKEN if taken[probe.op] else DECLINED for probe in batch]


def taken_by_vela(graph: Graph, compiled: Graph) -> list[bool]:
    """An op is on the CPU if Vela's output has an op of its kind with a result of its name."""
    names = tensor_names(graph)
    left = {(op.kind, tensor.name) for op in compiled.ops for tensor in op.outputs}
    return [all((op.kind, names[t]) not in left for t in op.outputs) for op in graph.ops]
