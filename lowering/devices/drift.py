"""Compares a profile with the compiler or runtime that it describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.devices.fault_probes import fault_probes
from lowering.devices.judging.comparison import difference
from lowering.devices.judging.trial import left_by_compiler
from lowering.devices.op_context import OpContext, Survey
from lowering.devices.probes import Probe, probe_graph, probes
from lowering.devices.profile import Profile
from lowering.devices.samples import Feeds, negative, random_feeds
from lowering.emit import DEFAULT_SIGNATURE, serialize
from lowering.graph.builder import prune
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph
from lowering.graph.operation import FLOAT, INT8
from lowering.graph.table import OPERATIONS
from lowering.runtimes.backends import COMPILERS, attempt
from lowering.runtimes.outcome import Refused, Runs

TAKEN, DECLINED, FAILED = "takes it", "declines it", "fails the model"
# Integers from 1 to 2 are valid indices and divisors in every probe.
_INTEGER_LIMIT = 3
_MOST_IN_A_BATCH = 32
_QUICK_TOOLS = ("vela", "interpreter")
_PROBED_EVERYWHERE = ("float32", "int8", "uint8", "int16", "int32", "bool")
_FOR_POSITIVES = ("SQRT", "RSQRT", "LOG", "DIV", "POW")
_ON_RAW_INTEGERS = ("CAST", "BITCAST", "BITWISE_XOR", "RIGHT_SHIFT", "FLOOR_DIV", "FLOOR_MOD")


@frozen
class Drift:
    probe: str
    claimed: str
    found: str


@frozen
class Checked:
    """`unprobed` are ops that the profile names and that no probe covers."""

    taken: int
    declined: int
    drift: tuple[Drift, ...]
    unprobed: tuple[str, ...]


def check_profile(
    profile: Profile, host: Profile, candidates: Sequence[Probe] | None = None
) -> Checked:
    """A device is asked only about ops that `host` can run: no model has the others."""
    # If the plainest model fails, the tool is at fault, and that must not pass for drift.
    _answers(profile, probes()[:1])
    asked = list(_probes_for(profile) if candidates is None else candidates)
    if profile.tool != "interpreter":
        asked = [probe for probe in asked if _claim(host, probe) == TAKEN]
    if profile.tool == "gpu":  # its binding can neither feed nor read int16
        asked = [p for p in asked if all(t.dtype != "int16" for t in probe_graph([p]).tensors())]
    claims = {probe: _claim(profile, probe) for probe in asked}
    # Probes share a model, unless they should fail it, or the tool only counts what it leaves.
    is_compiler = profile.tool in COMPILERS
    shared = [p for p in asked if claims[p] == TAKEN or (claims[p] == DECLINED and is_compiler)]
    size = len(asked) + 1 if profile.tool in _QUICK_TOOLS else _MOST_IN_A_BATCH
    batches = [shared[start : start + size] for start in range(0, len(shared), size)]
    found: dict[Probe, str] = {}
    for batch in (*batches, *([probe] for probe in asked if probe not in shared)):
        found.update(zip(batch, ask(profile, batch), strict=True))
    drift = tuple(Drift(p.label, claims[p], found[p]) for p in asked if claims[p] != found[p])
    taken = sum(claim == TAKEN for claim in claims.values())
    named = {kind for entry in profile.support for kind in entry.scope.ops or ()}
    unprobed = sorted(named - {op.kind for probe in asked for op in probe.ops})
    return Checked(taken, len(asked) - taken, drift, tuple(unprobed))


def _probes_for(profile: Profile) -> list[Probe]:
    """A slow tool is asked only about the types that nxpu writes, and about known faults."""
    if profile.tool in _QUICK_TOOLS:
        return probes()
    return [probe for probe in probes() if _is_written(probe)] + fault_probes()


def _is_written(probe: Probe) -> bool:
    main, row = Survey().visit(probe.op).main, OPERATIONS.get(probe.op.kind)
    assert main is not None
    if main.quantization and probe.op.kind in _ON_RAW_INTEGERS:
        return False
    return main.dtype in _PROBED_EVERYWHERE and main.dtype in (row.dtypes if row else FLOAT | INT8)


def _claim(profile: Profile, probe: Probe) -> str:
    survey = Survey(probe.ops)
    contexts: list[OpContext] = [survey.visit(op) for op in probe.ops]
    if not (declines := list(filter(None, map(profile.decline, contexts)))):
        return TAKEN
    return FAILED if any(each.fatal for each in declines) or profile.kind == "cpu" else DECLINED


def ask(profile: Profile, batch: Sequence[Probe]) -> list[str]:
    """What the device does with each probe. A batch is halved down to the probes at fault."""
    try:
        if answers := _answers(profile, batch):
            return answers
    except Refused:
        if len(batch) == 1:
            return [FAILED]
    middle = len(batch) // 2
    return ask(profile, batch[:middle]) + ask(profile, batch[middle:])


def _answers(profile: Profile, batch: Sequence[Probe]) -> list[str] | None:
    """None if the tool does not say which of several probes it declined."""
    graph = probe_graph(batch)
    if profile.tool in COMPILERS:
        taken = dict(zip(graph.ops, ops_taken(graph, profile), strict=True))
        return [TAKEN if all(taken[op] for op in probe.ops) else DECLINED for probe in batch]
    data, samples = serialize(graph), _samples(graph)
    runs = [(DEFAULT_SIGNATURE, feeds) for feeds in samples]
    outcome = attempt(profile.tool, profile.config, data, runs)
    if profile.tool != "interpreter":
        _require_right(graph, data, runs, outcome.outputs)
    if outcome.ops_on_cpu:
        return [DECLINED] if len(batch) == 1 else None
    return [TAKEN] * len(batch)


def _samples(graph: Graph) -> list[Feeds]:
    """Of both signs, and negative. The interpreter fails on some quantized values below zero."""
    positive = random_feeds(graph, np.abs, _INTEGER_LIMIT, {})
    fussy = {t for op in graph.ops if op.kind in _FOR_POSITIVES for t in op.operands}
    kept = {key: positive[key] for key, tensor in graph.inputs.items() if tensor in fussy}
    signs = np.positive, negative
    return [{**random_feeds(graph, sign, _INTEGER_LIMIT, {}), **kept} for sign in signs]


def _require_right(graph: Graph, data: bytes, runs: Runs, results: Sequence[Feeds]) -> None:
    """Each output is the interpreter's, or NumPy's: only that is exact with packed weights."""
    interpreted = attempt("interpreter", "", data, runs).outputs
    for (_, feeds), expected, actual in zip(runs, interpreted, results, strict=True):
        for key, tensor in graph.outputs.items():
            one = prune(replace(graph, outputs={key: tensor}))
            found = difference(one, None, expected, actual)
            if found and all(op.kind in OPERATIONS for op in one.ops):
                found = difference(one, None, evaluate(one, feeds), actual)
            if found:
                raise Refused(found)


def ops_taken(graph: Graph, profile: Profile) -> list[bool]:
    """For each op, whether the profile's compiler takes it."""
    outcome = attempt(profile.tool, profile.config, serialize(graph), [])
    left = left_by_compiler(graph, outcome.compiled) if outcome.compiled else set()
    return [op not in left for op in graph.ops]
