"""Builds `decode` and the prefills from a step, with the ports that LiteRT-LM asks for.

    tokens: i32[1,N]   input_pos: i32[N]   kv_cache_k_0: f32[1,H,T,D]   kv_cache_v_0: f32[1,H,D,T]

Token i goes to row `input_pos[0] + i`. The runtime owns the caches and zeroes them, so they may
have the layout in which no product transposes them, and adding a mask is enough to hide a row.

A *fixed* model has a prefill for each length, and makes its own mask. A *growing* one has one
prefill, with N and T resizable, so attention costs only the filled rows; its `mask` is an input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from grammar.diagnostics import CompileError, Unsupported
from grammar.frozen import frozen
from lowering.fuse.resizing import resizable
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import Builder
from lowering.graph.check import check
from lowering.graph.edit import separate_outputs
from lowering.graph.ir import Graph, Op, Tensor, prune
from lowering.language.attention import Attention, find_attention
from lowering.language.batching import Batch
from lowering.language.caches import Cache
from lowering.language.positions import Positions
from lowering.language.roles import APPEND, Step, readings
from lowering.language.settings import DEFAULT_LENGTHS, Language
from lowering.language.simplifying import simplified

DECODE, PREFILL = "decode", "prefill"
HIDDEN = -1e30  # added to the score of a row that a token does not see
# The counts and rows at which a growing graph is built. Any will do that no axis merges with.
SAMPLE_COUNTS, SAMPLE_ROWS = (11, 13), (17, 19)


@frozen
class Slot:
    """A cache as a port. Keys have their rows on axis 2, and values on axis 3."""

    cache: Cache
    axis: int

    def shape(self, rows: int) -> tuple[int, ...]:
        heads, depth = self.cache.elements.shape
        return (1, heads, rows, depth) if self.axis == 2 else (1, heads, depth, rows)


@frozen
class Decoder:
    """`rows` is the length of the caches, or None if they grow."""

    step: Step
    slots: Mapping[str, Slot]
    graphs: Mapping[str, Graph]
    rows: int | None


def decoder_of(
    graph: Graph, bounds: Mapping[str, int], settings: Language, *, for_cpu: bool
) -> Decoder:
    failures: list[CompileError] = []
    for step in readings(graph, settings.roles, bounds):
        try:
            return _Maker(simplified(step), for_cpu).decoder(settings.lengths)
        except Unsupported as failure:
            failures.append(failure)
    raise failures[0]


class _Maker:
    def __init__(self, step: Step, for_cpu: bool) -> None:
        self.step, self.for_cpu, self.positions = step, for_cpu, Positions(step)
        self.attention = {each.mix.op: each for each in find_attention(step, self.positions)}
        self.slots: dict[str, Slot] = {}
        for letter, axis in ("k", 2), ("v", 3):
            caches = (each.keys if axis == 2 else each.values for each in self.attention.values())
            for number, cache in enumerate(dict.fromkeys(caches)):
                self.slots[f"kv_cache_{letter}_{number}"] = Slot(cache, axis)
        self.ops = self._needed()

    def _needed(self) -> tuple[Op, ...]:
        """The step's ops, with each attention as one op on its query and its new rows."""
        stand_ins = {
            op: replace(op, inputs=(each.scores.other, each.keys.update, each.values.update))
            for op, each in self.attention.items()
        }
        ops = tuple(stand_ins.get(op, op) for op in self.step.graph.ops)
        graph = prune(Graph({}, {"": self.step.logits}, ops))
        for op in graph.ops:
            for key, tensor in self.step.caches.items():
                if tensor in op.operands:
                    message = f"`{key}` is used for something other than causal attention"
                    advice = (
                        "that is one softmax over its rows, with no parts joined by a later step"
                    )
                    raise Unsupported(message, op.span, help=advice)
        self.attention = {new: self.attention[op] for op, new in stand_ins.items()}
        return graph.ops

    def decoder(self, lengths: Sequence[int]) -> Decoder:
        context = self.step.context
        has_window = any(each.window < context for each in self.attention.values())
        if not lengths and self.for_cpu and not has_window:
            graphs = {PREFILL: self._growing(SAMPLE_COUNTS), DECODE: self._growing([1])}
            return Decoder(self.step, self.slots, graphs, None)
        lengths = sorted({min(length, context) for length in lengths or DEFAULT_LENGTHS})
        # The runtime pads a prompt's last part, and DYNAMIC_UPDATE_SLICE would shift one that
        # ran past the end.
        rows = context + lengths[-1]
        graphs = {f"{PREFILL}_{n}": _Signature(self, n, rows, False).prefill() for n in lengths}
        graphs[DECODE] = _Signature(self, 1, rows, False).decode()
        return Decoder(self.step, self.slots, graphs, rows)

    def _growing(self, counts: Sequence[int]) -> Graph:
        sizes = [(count, SAMPLE_ROWS[0]) for count in counts] + [(counts[0], SAMPLE_ROWS[1])]
        builders = (_Signature(self, count, rows, True) for count, rows in sizes)
        first, *others = (each.prefill() if each.count > 1 else each.decode() for each in builders)
        graph = resizable(first, others)
        if (graph.inputs["mask"].signature or ()).count(-1) != len(others):
            advice = "give lengths with --prefill"
            raise Unsupported("this step cannot take prompts of any length", help=advice)
        return graph


class _Signature:
    def __init__(self, maker: _Maker, count: int, rows: int, grows: bool) -> None:
        self._maker, self.count, self._rows = maker, count, rows
        step, out = maker.step, Builder()
        self._out, self._position = out, out.input([count], "int32")
        self._inputs = {"tokens": out.input([1, count], "int32"), "input_pos": self._position}
        if grows:
            self._inputs["mask"] = out.input([1, 1, count, rows])
        self._inputs |= {key: out.input(slot.shape(rows)) for key, slot in maker.slots.items()}
        self._keys = {slot: key for key, slot in maker.slots.items()}
        varying = {step.position: self._position, step.token: self._inputs["tokens"]}
        self._batch, self._caches = Batch(out, count, varying), dict[str, Tensor]()
        tabulated = () if maker.for_cpu else _waves(maker.ops, maker.positions)
        for op in maker.ops:
            if op in maker.attention:
                self._batch.varying[op.output] = self._attend(maker.attention[op])
            elif op.output in tabulated:
                table = maker.positions.table(op.output)
                self._batch.varying[op.output] = out.op("GATHER", table, self._position)
            else:
                self._batch.add(op)

    def prefill(self) -> Graph:
        return self._finish({})

    def decode(self) -> Graph:
        logits = self._maker.step.logits
        result = self._batch.rows(logits, [1, logits.size])
        if result.dtype != "float32":
            result = self._out.op("CAST", result, dtype="float32")
        return self._finish({"logits": result})

    def _finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        caches = {key: self._caches[key] for key in self._maker.slots}
        graph = self._out.finish(self._inputs, {**outputs, **caches})
        graph = prevent_overwrites(separate_outputs(graph))
        check(graph)
        return graph

    def _moved(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        wide = [axis for axis in order if tensor.shape[axis] > 1]
        if wide == sorted(wide):
            return self._out.reshape(tensor, [tensor.shape[axis] for axis in order])
        return self._out.op("TRANSPOSE", tensor, order)

    def _appended(self, slot: Slot) -> Tensor:
        out, cache, key = self._out, slot.cache, self._keys[slot]
        elements, size = cache.elements.ravel(), cache.update.size
        new = self._batch.rows(cache.update, [size])
        if (np.diff(elements) != 1).any():
            new = out.op("GATHER", new, elements, axis=1)
        elif elements.size < size:
            new = out.op("SLICE", new, [0, int(elements[0])], [self.count, elements.size])
        for dtype in cache.casts:
            new = out.op("CAST", new, dtype=dtype)
        new = out.reshape(new, (1, self.count, *cache.elements.shape))
        new = self._moved(new, [0, 2, 1, 3] if slot.axis == 2 else [0, 2, 3, 1])
        first = out.op("SLICE", self._position, [0], [1]) if self.count > 1 else self._position
        start = out.op("PAD", first, [[slot.axis, 3 - slot.axis]])
        self._caches[key] = out.op(APPEND, self._inputs[key], new, start)
        return self._caches[key]

    def _mask(self, window: int, repeats: int) -> Tensor:
        """To be added to scores of [1, heads, repeats * count, rows]."""
        out = self._out
        if not (mask := self._inputs.get("mask")):
            position = out.reshape(self._position, (1, 1, self.count, 1))
            rows = np.arange(self._rows, dtype=np.int32).reshape(1, 1, 1, -1)
            seen = out.op("GREATER_EQUAL", position, rows)
            if window < self._maker.step.context:
                seen = out.op("LOGICAL_AND", seen, out.op("LESS", position, rows + window))
            mask = out.op("SELECT_V2", seen, np.float32(0), np.float32(HIDDEN))
        is_tiled = repeats > 1 and self.count > 1
        return out.op("CONCATENATION", *[mask] * repeats, axis=2) if is_tiled else mask

    def _attend(self, attention: Attention) -> Tensor:
        out, count, scores, mix = self._out, self.count, attention.scores, attention.mix
        parts = scores.op, attention.softmax, mix.op
        out.spans = tuple(dict.fromkeys(span for op in parts for span in op.spans))
        out.steps = tuple(sorted({step for op in parts for step in op.steps}))
        keys = self._appended(Slot(attention.keys, 2))
        values = self._appended(Slot(attention.values, 3))
        heads, repeats = scores.heads, scores.rows
        query = self._turned(self._batch.rows(scores.other), scores.is_other_turned)
        query = out.reshape(query, (count, heads, repeats, keys.shape[3]))
        query = self._moved(query, [1, 2, 0, 3])
        x = self._product(out.reshape(query, (1, heads, repeats * count, keys.shape[3])), keys)
        for step in attention.scaling:
            operands = [x if t is step.source else out.reshape(t, ()) for t in step.op.operands]
            (x,) = out.copy(step.op, operands)
        x = out.op("ADD", x, self._mask(attention.window, repeats))
        for op in attention.softmax, *(step.op for step in attention.rounding):
            (x,) = out.copy(op, [x])
        x = self._product(x, values)
        x = self._moved(out.reshape(x, (heads, repeats, count, values.shape[2])), [2, 0, 1, 3])
        if not mix.is_result_turned:
            return x
        *batch, depth, rows = mix.op.output.shape
        return self._turned(out.reshape(x, (count, *batch, rows, depth)), True)

    def _turned(self, tensor: Tensor, is_turned: bool) -> Tensor:
        *leading, rows, columns = range(tensor.rank)
        return self._moved(tensor, [*leading, columns, rows]) if is_turned else tensor

    def _product(self, x: Tensor, cache: Tensor) -> Tensor:
        """XNNPACK first copies the right operand, which for one token costs more than the sums."""
        if self.count > 1 or not self._maker.for_cpu:
            return self._out.op("BATCH_MATMUL", x, cache, adj_y=True)
        return self._turned(self._out.op("BATCH_MATMUL", cache, x, adj_y=True), True)


def _waves(ops: Sequence[Op], positions: Positions) -> set[Tensor]:
    """The last tensors made from sines of the position. In float16, the angles would be lost."""
    waves: set[Tensor] = set()
    for op in ops:
        if op.output in positions.known and (op.kind in ("SIN", "COS") or waves & {*op.operands}):
            waves.update(op.outputs)
    return {t for op in ops if op.output not in positions.known for t in op.operands} & waves
