"""`int8-weights` and `f16`: smaller constants under float activations, with no calibration."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from grammar.diagnostics import Diagnostic
from lowering.graph.builder import Builder, Producers, prune
from lowering.graph.edit import expand_ops, substitute
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import channel_axis
from lowering.quantize.grid import WEIGHT_LIMIT, int8_weights, is_real, symmetric
from lowering.quantize.integers.operators import CONVERSIONS
from lowering.quantize.packed import (
    adjusted,
    fast_lookup,
    fast_product,
    fast_rows,
    fast_weights,
    find_packed,
    unpacked_constants,
)
from lowering.quantize.tied import ids_of_rows

Product = Callable[[Builder, Op], Tensor]

# A smaller constant saves less than its DEQUANTIZE costs.
SMALLEST_HALVED = 64
# Relative to the largest element. Only values beyond float16's normal range move further.
HALF_TOLERANCE = 2.0**-10
# A smaller table is seldom weights, and is not worth two more ops.
SMALLEST_TABLE = 1024


def to_half(graph: Graph, kept: Collection[Op]) -> tuple[Graph, list[Diagnostic]]:
    """Stores float32 constants as float16. The interpreter widens them once, as it loads."""
    widened: dict[Tensor, Tensor] = {}
    ops: list[Op] = []
    notes = []
    for tensor, readers in graph.consumers().items():
        readers = [op for op in readers if op not in kept]
        if tensor.data is None or tensor.dtype != "float32" or tensor.size < SMALLEST_HALVED:
            continue
        if not readers:
            continue
        first = readers[0]
        if (halves := _halved(tensor.data)) is None:
            message = f"a constant of {first.kind} stays float32: it is outside float16's range"
            notes.append(Diagnostic("info", message, first.span))
            continue
        stored = Tensor(tensor.shape, "float16", halves, name=tensor.name)
        widened[tensor] = Tensor(tensor.shape, "float32")
        ops.append(Op("DEQUANTIZE", (stored,), (widened[tensor],), {}, first.spans, first.steps))
    return substitute(replace(graph, ops=(*ops, *graph.ops)), widened, {*kept, *ops}), notes


def _halved(values: np.ndarray) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    finite = np.isfinite(values)
    error = np.abs(halves[finite] - values[finite]).max(initial=0)
    return halves if error <= HALF_TOLERANCE * np.abs(values[finite]).max(initial=0) else None


def float_weights(weights: Tensor, producers: Producers) -> Tensor | None:
    """The constant behind finite float weights, which may be stored as f16. None if packed."""
    producer = producers.producer(weights)
    if producer and producer.kind in CONVERSIONS and is_real(stored := producer.operands[0]):
        weights = stored
    return weights if weights.data is not None and np.isfinite(weights.data).all() else None


def shrink_weights(
    graph: Graph, kept: Collection[Op], products: Mapping[Op, Product]
) -> tuple[Graph, list[Diagnostic]]:
    """Weights become int8, but for the ops that `products` builds in another way."""
    shrinker = _Shrinker(graph, products)
    graph = expand_ops(graph, shrinker.shrink, kept)
    if shrinker.tables and any(op.kind == "EMBEDDING_LOOKUP" for op in graph.ops):
        graph = expand_ops(graph, shrinker.tied_rows, kept)
    return graph, list(dict.fromkeys(shrinker.notes))


class _Shrinker:
    def __init__(self, graph: Graph, products: Mapping[Op, Product]) -> None:
        self.graph = graph
        self.products = {op.output: product for op, product in products.items()}
        self.producers = Producers(graph.ops)
        self.notes: list[Diagnostic] = []
        self.noisy: set[Tensor] = set()  # made from a product whose input is rounded
        # What became of packed weights: codes, and an offset for each run of them.
        self.tables: dict[Tensor, tuple[Tensor, np.ndarray]] = {}

    def shrink(self, out: Builder, op: Op) -> Tensor | None:
        # What is appended to a cache must be read as later calls will read it.
        if op.kind != "DYNAMIC_UPDATE_SLICE" and not self.noisy.isdisjoint(op.operands):
            self.noisy.update(op.outputs)
        if op.output.dtype != "float32":
            return None
        match op.kind:
            case "FULLY_CONNECTED":
                product = self.products.get(op.output, self.fully_connected)(out, op)
                self.noisy.update(op.outputs if product else ())
                return product
            case "CONV_2D" if op.operands[0].shape[-1] == op.operands[1].shape[-1]:
                weights = self.rounded(op.operands[1], 0)
                return weights and out.copy(op, _with_weights(op, weights))[0]
            case "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV":
                return self.widened_on_load(out, op, channel_axis(op))
            case "BATCH_MATMUL":
                columns = op.operands[1].rank - (2 if op.options.get("adj_y") else 1)
                return self.widened_on_load(out, op, columns)
            case "EMBEDDING_LOOKUP":
                return fast_lookup(out, op)
            case "GATHER" if op.operands[0].size >= SMALLEST_TABLE:
                return self.table(out, op)
            case "CAST" if op.operands[0].dtype == "float16":
                return self.from_halves(out, op)
        return None

    def from_halves(self, out: Builder, op: Op) -> Tensor | None:
        """Rows of a float16 table are rounded too, as a product with that table is.

        A float16 buffer between two steps is far finer than a rounded product before it, and goes.
        """
        path, tensor = list[Op](), op.operands[0]
        while (source := self.producers.producer(tensor)) and source.kind in ("RESHAPE", "SLICE"):
            path.insert(0, source)
            tensor = source.operands[0]
        if source and source.kind == "GATHER" and source.operands[0].size >= SMALLEST_TABLE:
            rows = self.table(out, source)
        elif source and source.kind == "CAST" and set(source.steps).isdisjoint(op.steps):
            wide = source.operands[0]
            rows = wide if wide in self.noisy and wide.dtype == "float32" else None
        else:
            return None
        for step in path if rows else ():
            (rows,) = out.copy(step, [rows, *step.inputs[1:]])
        return rows

    def rounded(self, weights: Tensor, axis: int) -> Tensor | None:
        found = float_weights(weights, self.producers)
        return found and int8_weights(found, axis)

    def fully_connected(self, out: Builder, op: Op) -> Tensor | None:
        weights = op.operands[1]
        packed = find_packed(weights, self.producers)
        if packed is not None and (fast := fast_weights(packed)) is not None:
            if max(map(abs, packed.limits)) > WEIGHT_LIMIT:
                self.note(
                    op, "packed weights of size 128 become 127, the most that int8 kernels take"
                )
            self.tables[weights] = fast, packed.offsets
            return fast_product(out, op, fast, packed.offsets)
        rounded = self.rounded(weights, 0)
        if rounded is None and (unpacked := self.unpacked(weights)):
            self.note(op, "no fast kernel takes these packed weights: they are rounded to int8")
            if rounded := self.rounded(replace(unpacked, name=packed.name if packed else ""), 0):
                self.tables[weights] = rounded, np.zeros(1)
        if rounded is None:
            return None
        return out.copy(op, _with_weights(op, rounded), asymmetric_quantize_inputs=True)[0]

    def tied_rows(self, out: Builder, op: Op) -> Tensor | None:
        lookup = adjusted(op.output, self.producers)[0]
        is_lookup = lookup and lookup.kind == "EMBEDDING_LOOKUP" and op.kind != "RESHAPE"
        for weights, (codes, offsets) in self.tables.items() if is_lookup else ():
            if ids := ids_of_rows(op.output, weights, self.producers):
                return fast_rows(out, out.reshape(ids, (ids.size,)), codes, offsets)
        return None

    def unpacked(self, weights: Tensor) -> Tensor | None:
        """One tensor at a time: all of a large model's weights would not fit as floats."""
        return unpacked_constants(prune(replace(self.graph, outputs={"": weights}))).get(weights)

    def widened_on_load(self, out: Builder, op: Op, axis: int) -> Tensor | None:
        """For ops whose kernel for int8 weights is missing, or slower than the float one."""
        weights = self.rounded(op.operands[1], axis)
        return weights and out.copy(op, _with_weights(op, out.op("DEQUANTIZE", weights)))[0]

    def table(self, out: Builder, op: Op) -> Tensor | None:
        """Gathers int8 rows and their scales, so the whole table is never widened."""
        table, indices = op.operands
        is_by_row = not op.options.get("axis") and not op.options.get("batch_dims")
        # A last axis of 1 is that of the scales or minima of a table that is packed already.
        is_plain = table.rank > 1 and table.shape[-1] > 1
        rounded = self.rounded(table, 0) if is_by_row and is_plain else None
        if rounded is None or rounded.quantization is None:
            return None
        scales = rounded.quantization.scales.reshape(-1, *[1] * (table.rank - 1))
        codes = out.op("GATHER", replace(rounded, quantization=symmetric(np.ones(1))), indices)
        return out.op("MUL", out.op("DEQUANTIZE", codes), out.op("GATHER", scales, indices))

    def note(self, op: Op, message: str) -> None:
        self.notes.append(Diagnostic("info", message, op.span))


def _with_weights(op: Op, weights: Tensor) -> list[Tensor | None]:
    return [op.inputs[0], weights, *op.inputs[2:]]
