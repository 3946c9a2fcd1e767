"""From the formulas of one dispatch to a graph of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.classify.context import Shared
from lowering.classify.elementwise.bytes import before_truncation
from lowering.classify.lowerer import Selector
from lowering.classify.tensors.labelled import Labelled
from lowering.classify.tensors.sources import Sources, declared_dtype, dtype_of, retyped
from lowering.classify.tensors.strides import fitted_range
from lowering.formula.budget import Budget
from lowering.formula.contexts import loads_in, with_definitions
from lowering.formula.core.arrays import Cell, Final, Output
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.rewrite import transform
from lowering.formula.core.scalar import STEPS
from lowering.formula.core.terms import REAL_ZERO, extent, walk
from lowering.formula.formulas import Formulas
from lowering.formula.simplify import Simplifier
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Op, Shape, Tensor, prune
from lowering.graph.tape import Tape
from lowering.misses import Miss


@frozen
class Fragment:
    """Each tensor of `graph` covers its binding from byte 0 on.

    `reaches` has, for each constant, its bytes up to the end of the last row that is read.
    `with_constants` gives the fragment for other constants of the same sizes, without classifying
    again, or None if they need other operations.
    """

    graph: Graph
    misses: tuple[Miss, ...]
    promises: tuple[Diagnostic, ...]
    reaches: Mapping[str, int]
    with_constants: Callable[[Mapping[str, np.ndarray]], Fragment | None]


def classify(
    formulas: Formulas,
    *,
    constants: Mapping[str, np.ndarray],
    keep: Collection[str] = (),
    shapes: Mapping[str, Shape],
    budget: Budget | None = None,
) -> Fragment:
    """`constants` are raw bytes. The unwritten cells of a buffer in `keep` stay as they were."""
    builder = Tape(constants)
    loads = list(loads_in((output.value, Facts()) for output in formulas.outputs))
    kept = [array for array in formulas.inputs if array.name in keep or array in formulas.touched]
    sources = Sources(builder, formulas, loads, builder.weights, shapes)
    results = [load.cell.array.state for load, _ in loads if isinstance(load.cell.array, Final)]
    states = list(dict.fromkeys(results))
    shared = Shared(sources, kept, states, Simplifier(budget), _stepped(formulas))
    lowerer = Selector(builder, shared)
    outputs = {}
    for output in formulas.outputs:
        builder.spans = (output.span,)
        outputs[output.buffer.name] = _whole_buffer(
            lowerer, shared, output, shapes.get(output.buffer.name)
        )
    inputs = {
        array.name: sources.inputs[array] for array in formulas.inputs if array in sources.inputs
    }
    graph = builder.finish(inputs, outputs)
    reaches = {
        array.name: sources.natural_size(array)
        for array in formulas.touched
        if sources.is_constant(array)
    }
    promises = (*formulas.promises, *shared.promises.values())
    misses = tuple(shared.misses)

    def fragment(graph: Graph) -> Fragment:
        graph = _with_natural_inputs(graph, shapes)
        return Fragment(graph, misses, promises, reaches, with_constants)

    def with_constants(others: Mapping[str, np.ndarray]) -> Fragment | None:
        if any(others[name][:4].tobytes() != word for name, word in sources.numbers.items()):
            return None
        replayed = builder.replay(graph, others)
        return fragment(replayed) if replayed else None

    return fragment(graph)


def _stepped(formulas: Formulas) -> set[str]:
    """The kinds of term under a rounding or a comparison. No rounding changes a sign."""
    roots = with_definitions([output.value for output in formulas.outputs])
    steps = (t for t in walk(*roots) if t.op in STEPS and REAL_ZERO not in t.args)
    return {term.op for term in walk(*steps)}


def _whole_buffer(lowerer: Selector, shared: Shared, output: Output, shape: Shape | None) -> Tensor:
    builder, buffer = lowerer.builder, output.buffer
    lowerer.promised = lowerer.masked.promised = output.promised
    value = transform(output.value, shared.sources.number)
    value = value if value is output.value else shared.simplify(value)
    level = before_truncation(value) if output.width == 8 else None
    is_signed = output.width != 8 or not level and bounds(output.value)[0] < 0
    cell = Cell(buffer, output.width, output.kind, is_signed)
    dtype = dtype_of(cell.kind, cell.width, cell.signed)
    tensor = lowerer.layout.cast(
        Labelled(lowerer.laid_out(output.axes, level or value), ()), dtype
    ).tensor
    if Labelled(tensor, output.axes).dimensions() is None or tensor.rank < len(output.axes) <= 4:
        tensor = builder.reshape(tensor, tuple(map(extent, output.axes)) or (1,))
    else:
        tensor = builder.reshape(tensor, _natural(tensor.shape))
    length, end = shared.sources.size(buffer) * 8 // output.width, output.start + tensor.size
    if output.start or end < length:
        flat = builder.reshape(tensor, (tensor.size,))
        if buffer in shared.kept:
            old = shared.sources.cells(cell)
            before = [fitted_range(builder, old, 0, output.start)] if output.start else []
            after = [fitted_range(builder, old, end, length)] if end < length else []
            tensor = builder.op("CONCATENATION", *before, flat, *after, axis=0)
        else:
            tensor = fitted_range(builder, flat, -output.start, length - output.start)
    if shape and math.prod(shape) == buffer.size:  # it counts bytes, as a texture's does
        return builder.reshape(
            tensor if output.width == 8 else retyped(builder, tensor, "uint8"), shape
        )
    if shape is not None or dtype in ("int16", "uint16"):
        tensor = (
            retyped(builder, tensor, declared_dtype(buffer))
            if dtype != declared_dtype(buffer)
            else tensor
        )
        tensor = builder.reshape(tensor, shape or tensor.shape)
    return tensor


def _with_natural_inputs(graph: Graph, given: Collection[str]) -> Graph:
    """An input is made flat, and then takes the shape in which it is first used."""
    inputs, ops, consumers = {}, list(graph.ops), graph.consumers()
    for name, flat in graph.inputs.items():
        uses = (op for op in consumers[flat] if op.kind == "RESHAPE" and name not in given)
        if use := next((op for op in uses if 1 < len(_natural(op.output.shape)) <= 4), None):
            shape = _natural(use.output.shape)
            if shape == use.output.shape:
                ops.remove(use)
            inputs[name] = use.output if shape == use.output.shape else replace(flat, shape=shape)
            ops.insert(0, Op("RESHAPE", (inputs[name], Builder().constant(flat.shape)), (flat,)))
        elif consumers[flat] or flat in graph.outputs.values():
            inputs[name] = flat
    return prune(Graph(inputs, graph.outputs, tuple(ops)))


def _natural(shape: Shape) -> Shape:
    """Without dimensions of size 1, but an image keeps its batch."""
    return shape if len(shape) == 4 else tuple(size for size in shape if size > 1) or (1,)
