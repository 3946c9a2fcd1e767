"""A pipeline whose extents were assumed, at other sizes: its true name, and what may be resized."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cached_property

import numpy as np

from grammar.frozen import frozen
from lowering.compiler.program import Program
from lowering.formula.budget import Budget
from lowering.fuse.resizing import resizable, resized
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Shape, Tensor
from lowering.launch.assume.guess import Guess
from lowering.launch.assume.limits import largest_limit
from lowering.launch.assume.terms import Unknown

Extents = Mapping[Unknown, int]

# Odd, and past any workgroup or tile, so that a kernel which only handles some sizes shows it.
FAR = 4099
NEAR, THIRD = 4, 3
MOST_EXTENTS = 8
MOST_STEPS_PER_DISPATCH = 12_000
SEARCHED_TERMS_PER_STEP = 15
MOST_EVALUATED_ELEMENTS = 1 << 16


@frozen
class Sized:
    """A program with its graph in canonical form, and as optimized."""

    program: Program
    canonical: Graph
    graph: Graph


@frozen
class Resizable:
    """`graph` has -1 in its signatures. Resized to `shapes`, it must compute `other`."""

    graph: Graph
    other: Program
    shapes: Mapping[str, Shape]


class OtherSizes:
    """Compiles `program` again with other values for the extents that were assumed.

    These compiles only improve a model that is right without them, so nothing that goes wrong in
    one may fail the real compile, and together they may take only so much work.
    """

    def __init__(self, program: Program, compile_with: Callable[[Guess, Budget], Sized]) -> None:
        self.program = program
        self._compile_with = compile_with
        self._budget = Budget(MOST_STEPS_PER_DISPATCH * len(program.steps))
        self._compiled: dict[frozenset[tuple[Unknown, int]], Sized | None] = {}
        guess = program.guess
        is_assumed = guess and any(flag in ("--param", "--shape") for flag, _ in guess.assumptions)
        self.extents = guess.analysis.probe() if guess and is_assumed else {}

    @property
    def probe(self) -> Sized | None:
        """At sizes where a matmul is not a product of scalars, if the kernel allows any."""
        return self._at(self.extents) if self.extents else None

    def _at(self, extents: Extents) -> Sized | None:
        key = frozenset(extents.items())
        if key not in self._compiled:
            self._compiled[key] = self._compile(extents)
        return self._compiled[key]

    def _compile(self, extents: Extents) -> Sized | None:
        assert self.program.guess is not None
        guess = Guess(self.program.guess.analysis, extents)
        if self._budget.left < 0:
            return None
        try:
            is_sound = guess.is_sound
            self._budget.spend(None, guess.effort // SEARCHED_TERMS_PER_STEP)
            return self._compile_with(guess, self._budget) if is_sound else None
        except Exception:
            return None

    def resizable(self, actual: Graph, preferred: Callable[[Graph], Graph]) -> Resizable | None:
        """`actual` again, with each extent marked that the kernel treats alike at every size.

        Compiles at other sizes then show which axes it is, and that no constant depends on it.
        A graph at size 1 has lost its axes, so it is made at the probe sizes and resized.
        It takes its `preferred` form, unless that form would fix one of the extents.
        """
        dispatches = self.program.pipeline.dispatches
        if len(self.extents) > MOST_EXTENTS or any(each.workgroups for each in dispatches):
            return None
        template, guess = self.probe, self.program.guess
        if template is None or guess is None:
            return None
        extents = {e: size for e, size in self.extents.items() if guess.analysis.is_uniform_in(e)}
        template = self._at(extents) if extents else None
        if template is None or any(s.fragment.misses for s in template.program.steps.values()):
            return None
        # A short step first: a graph that changes with its sizes may be huge at far ones.
        third = self._third(extents)
        if not (third and _differ_in_sizes_only(template.graph, third.graph)):
            extents = {
                extent: size
                for extent, size in extents.items()
                if _differ_in_sizes_only(template.graph, self._with(extents, extent, size + NEAR))
            }
        while extents and (template := self._at(extents)):
            far = {e: graph for e in extents if (graph := self._far(template.graph, extents, e))}
            if len(far) == len(extents):
                reshaped = {extent: preferred(graph) for extent, graph in far.items()}
                found = self._resized(preferred(template.graph), extents, reshaped, actual)
                return found or self._resized(template.graph, extents, far, actual)
            extents = {extent: extents[extent] for extent in far}
        return None

    def _third(self, extents: Extents) -> Sized | None:
        return self._at({extent: size + THIRD for extent, size in extents.items()})

    def _with(self, extents: Extents, extent: Unknown, size: int) -> Graph | None:
        other = self._at({**extents, extent: size})
        guess = other and other.program.guess
        # A size that the kernel's guards turn away has been replaced by one that they let in.
        return other.graph if other and guess and guess.values[extent] == size else None

    def _far(self, template: Graph, extents: Extents, extent: Unknown) -> Graph | None:
        """The graph when `extent` has risen alone, if nothing but its sizes changes."""
        size = extents[extent]
        far = self._with(extents, extent, size + self._rise)
        if not far or not _differ_in_sizes_only(template, far):
            return None
        # Inputs that did not keep step were either rounded, or have stopped growing at a limit.
        if any((far.inputs[n].size - t.size) % self._rise for n, t in template.inputs.items()):
            further = self._with(extents, extent, size + 2 * self._rise)
            if not _differ_in_sizes_only(far, further):
                return None
        return far

    @cached_property
    def _rise(self) -> int:
        """Past the kernel's own limits, but no further, since some lifts slow down with size."""
        assert self.program.guess is not None
        return max(FAR, largest_limit(self.program.guess.analysis.trace) | 1)

    def _resized(
        self, template: Graph, extents: Extents, far: Mapping[Unknown, Graph], actual: Graph
    ) -> Resizable | None:
        assert self.program.guess is not None
        values = self.program.guess.values
        steps = {e: Fraction(values[e] - size, self._rise) for e, size in extents.items()}
        graph, third = _resized_as(template, far, steps, actual), self._third(extents)
        if graph is None or third is None:
            return None
        shapes = {name: tensor.shape for name, tensor in third.graph.inputs.items()}
        as_third = resized(graph, shapes)
        if as_third is None or _port_sizes(as_third) != _port_sizes(third.graph):
            return None
        is_marked = all(_allows(tensor, shapes[name]) for name, tensor in graph.inputs.items())
        return Resizable(graph, third.program, shapes) if is_marked else None


def _differ_in_sizes_only(template: Graph, other: Graph | None) -> bool:
    marked = other and resizable(template, [other])
    return marked is not None and any(tensor.signature for tensor in marked.inputs.values())


def _resized_as(
    template: Graph, far: Mapping[Unknown, Graph], steps: Mapping[Unknown, Fraction], wanted: Graph
) -> Graph | None:
    """`template`, marked and resized by `steps` towards `far`, if it then computes `wanted`."""
    marked = resizable(template, list(far.values()))
    graph = resized(marked, {n: _shape_at(n, template, far, steps) for n in template.inputs})
    is_same = graph and _port_sizes(graph) == _port_sizes(wanted) and _agree(graph, wanted)
    return graph if is_same else None


def _allows(tensor: Tensor, shape: Shape) -> bool:
    allowed = tensor.signature or tensor.shape
    return len(allowed) == len(shape) and all(
        a in (-1, s) for a, s in zip(allowed, shape, strict=True)
    )


def _shape_at(
    name: str, template: Graph, others: Mapping[Unknown, Graph], steps: Mapping[Unknown, Fraction]
) -> Shape:
    """Takes an axis as a product of factors, each linear in one extent. A full step is 1."""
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
