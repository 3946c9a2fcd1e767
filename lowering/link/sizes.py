"""A pipeline whose extents were assumed, at other sizes: its true name, and what may be resized."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from grammar.diagnostics import CompileError
from lowering.fuse.resizing import resizable, resized
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Shape
from lowering.launch.assume.guess import Guess
from lowering.launch.assume.terms import Unknown
from lowering.link.listener import Collector
from lowering.link.program import Program, follow

Extents = Mapping[Unknown, int]

# Odd, and past any workgroup or tile, so that a kernel which only handles some sizes shows it.
FAR = 4099
NEAR = 3
MOST_RESIZABLE_EXTENTS = 8
MOST_EVALUATED_ELEMENTS = 1 << 16


@dataclass(frozen=True, slots=True)
class Resizable:
    """`graph` has -1 in its signatures. Resized to `shapes`, it must compute `other`."""

    graph: Graph
    other: Program
    shapes: Mapping[str, Shape]


def _assumed_extents(program: Program) -> dict[Unknown, int]:
    """The extents that were left unsaid, each with its probe size."""
    guess = program.guess
    is_assumed = guess and any(flag in ("--param", "--shape") for flag, _ in guess.assumptions)
    return guess.analysis.probe() if guess and is_assumed else {}


def _at_sizes(program: Program, extents: Extents) -> Program:
    assert program.guess is not None
    guess = Guess(program.guess.analysis, extents)
    return follow(program.drafts, guess, Collector(), explains=False)


def at_probe_sizes(program: Program) -> Program:
    """At sizes where a matmul is not a product of scalars, if the kernel and weights allow any."""
    extents = _assumed_extents(program)
    try:
        return _at_sizes(program, extents) if extents else program
    except CompileError:
        return program


def with_free_extents(
    program: Program, graph: Graph, graph_of: Callable[[Program], Graph]
) -> Resizable | None:
    """`graph` again, with the extents marked on which the graphs at two sizes agree.

    A graph at size 1 has lost its axes, so it is made at the probe sizes and resized from there.
    """
    probe = _assumed_extents(program)
    is_dispatch_given = any(dispatch.workgroups for dispatch in program.pipeline.dispatches)
    if not probe or len(probe) > MOST_RESIZABLE_EXTENTS or is_dispatch_given:
        return None
    try:
        return _Sizer(program, graph_of).resizable(graph, probe)
    except CompileError:
        return None


class _Sizer:
    def __init__(self, program: Program, graph_of: Callable[[Program], Graph]) -> None:
        assert program.guess is not None
        self.program = program
        self.actual = program.guess.values
        self.graph_of = graph_of

    def _graph(self, extents: Extents) -> Graph:
        return self.graph_of(_at_sizes(self.program, extents))

    def _agreeing(self, template: Graph, probe: Extents) -> dict[Unknown, Graph]:
        """For each extent that can change alone, the graph with that extent far larger."""
        others = {}
        for extent, size in probe.items():
            try:
                other = self._graph({**probe, extent: size + FAR})
            except CompileError:
                continue
            if any(tensor.signature for tensor in resizable(template, [other]).inputs.values()):
                others[extent] = other
        return others

    def resizable(self, actual: Graph, probe: Extents) -> Resizable | None:
        while probe:
            template = self._graph(probe)
            others = self._agreeing(template, probe)
            if len(others) == len(probe):
                break
            probe = {extent: probe[extent] for extent in others}
        else:
            return None
        marked = resizable(template, list(others.values()))
        steps = {extent: Fraction(self.actual[extent] - probe[extent], FAR) for extent in probe}
        shapes = {name: _shape_at(name, template, others, steps) for name in template.inputs}
        other = _at_sizes(self.program, {extent: size + NEAR for extent, size in probe.items()})
        third = self.graph_of(other)
        third_shapes = {name: tensor.shape for name, tensor in third.inputs.items()}
        graph, as_third = resized(marked, shapes), resized(marked, third_shapes)
        if graph is None or as_third is None or _port_sizes(as_third) != _port_sizes(third):
            return None
        is_marked = all(
            marked_size == -1 or size == other_size
            for name, tensor in graph.inputs.items()
            for marked_size, size, other_size in zip(
                tensor.signature or tensor.shape, tensor.shape, third_shapes[name], strict=False
            )
        )
        is_same = is_marked and _port_sizes(graph) == _port_sizes(actual) and _agree(graph, actual)
        return Resizable(graph, other, third_shapes) if is_same else None


def _shape_at(
    name: str, template: Graph, others: Mapping[Unknown, Graph], steps: Mapping[Unknown, Fraction]
) -> Shape:
    """Takes an axis as a product of factors, each linear in one extent. `steps` count in FAR."""
    shape = []
    for axis, size in enumerate(template.inputs[name].shape):
        growth = {e: Fraction(other.inputs[name].shape[axis], size) for e, other in others.items()}
        factor = math.prod(1 + (growth[extent] - 1) * steps[extent] for extent in others)
        shape.append(max(round(size * factor), 1))
    return tuple(shape)


def _port_sizes(graph: Graph) -> list[tuple[str, int, str]]:
    ports = (*graph.inputs.items(), *graph.outputs.items())
    return [(name, tensor.size, tensor.dtype) for name, tensor in ports]


def _agree(first: Graph, second: Graph) -> bool:
    """A kernel may treat its smallest sizes apart, which the probe sizes do not show."""
    if any(tensor.size > MOST_EVALUATED_ELEMENTS for tensor in second.tensors()):
        return [op.kind for op in first.ops] == [op.kind for op in second.ops]
    random = np.random.default_rng(0)
    # Every integer is 0, which is in range wherever it is an index.
    feeds = {
        name: random.uniform(0.25, 1, tensor.size).astype(tensor.dtype)
        for name, tensor in second.inputs.items()
    }
    results = [
        evaluate(graph, {name: feeds[name].reshape(t.shape) for name, t in graph.inputs.items()})
        for graph in (first, second)
    ]
    return all(
        np.allclose(results[0][name].ravel(), results[1][name].ravel(), 1e-4, 1e-6)
        for name in second.outputs
    )
