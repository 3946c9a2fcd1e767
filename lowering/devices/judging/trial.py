"""Puts a model through one device's runtime or compiler, and finds the first op at fault."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import islice

from grammar.frozen import frozen
from lowering.devices.judging.comparison import difference
from lowering.devices.profile import Profile
from lowering.devices.samples import Feeds, with_plain_ports
from lowering.emit import DEFAULT_SIGNATURE, read, serialize, tensor_names
from lowering.graph.edit import cut
from lowering.graph.evaluate import evaluate, trace
from lowering.graph.ir import Graph, Op
from lowering.runtimes.backends import attempt
from lowering.runtimes.outcome import Outcome, Refused


@frozen
class Subject:
    """A graph, and the inputs to compare it on."""

    graph: Graph
    samples: Sequence[Feeds]

    def part(self, ops: Sequence[Op]) -> Subject:
        """`ops` alone, on what reaches them in the whole graph."""
        inner = cut(self.graph, ops)
        outer, keys = with_plain_ports(inner), {t: key for key, t in inner.inputs.items()}
        samples = []
        for feeds in self.samples:
            met = ((keys[t], value) for t, value in trace(self.graph, feeds) if t in keys)
            samples.append({k: x.astype(outer.inputs[k].dtype) for k, x in islice(met, len(keys))})
        return Subject(outer, samples)


@frozen
class Trial:
    """`fault` is what went wrong, in words that follow the device's name."""

    outcome: Outcome | None
    fault: str = ""


def try_model(profile: Profile, subjects: Mapping[str, Subject], data: bytes = b"") -> Trial:
    """`data` is the model whose signatures are the `subjects`. Raises Absent."""
    data = data or serialize({key: subject.graph for key, subject in subjects.items()})
    runs = [(key, feeds) for key, subject in subjects.items() for feeds in subject.samples]
    try:
        outcome = attempt(profile.tool, profile.config, data, runs)
    except Refused as refusal:
        return Trial(None, f"refuses the model: {refusal}")
    for (key, feeds), actual in zip(runs, outcome.outputs, strict=False):
        graph = subjects[key].graph
        if found := difference(graph, feeds, evaluate(graph, feeds), actual):
            return Trial(outcome, f"gives wrong values: {found}")
    return Trial(outcome)


def fails(profile: Profile, subject: Subject, ops: Sequence[Op]) -> bool:
    return bool(try_model(profile, {DEFAULT_SIGNATURE: subject.part(ops)}).fault)


def first_fault(profile: Profile, subject: Subject, ops: Sequence[Op]) -> Op | None:
    """The op that makes a sound beginning of `ops` a faulty one, found by bisection."""
    lengths = range(1, len(ops) + 1)
    position = bisect_left(lengths, True, key=lambda n: fails(profile, subject, ops[:n]))
    return ops[position] if position < len(ops) else None


def left_by_compiler(graph: Graph, compiled: bytes, key: str = DEFAULT_SIGNATURE) -> set[Op]:
    """An op is left to the CPU if the compiled model has one of its kind and its result's name."""
    model, names = read(compiled), tensor_names(graph)
    ops = model.signatures.get(key, model.graph).ops
    left = {(op.kind, tensor.name) for op in ops for tensor in op.outputs}
    return {op for op in graph.ops if any((op.kind, names[t]) in left for t in op.outputs)}
