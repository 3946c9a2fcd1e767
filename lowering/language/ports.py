"""Gives each number that a step takes a port of its own, and a cache of packed halves their type.

    state: u32[4], of which only [0] and [1] are picked   →   state[0]: u32[1], state[1]: u32[1]
    keys: u32[64], read by `unpack2x16float`              →   keys: f16[128]

The result has other ports than the kernels have. Only the step that prefills are made of uses it.
"""

from __future__ import annotations

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.edit import substitute
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.table import OPERATIONS, with_defaults

APPEND = "DYNAMIC_UPDATE_SLICE"
REARRANGING = (
    *("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V"),
    *("TILE", "BROADCAST_TO", "GATHER"),
)


def with_plain_ports(graph: Graph) -> Graph:
    for key, port in graph.inputs.items():
        if "int" in port.dtype and port.size > 1:
            graph = _as_halves(graph, key) or _as_numbers(graph, key) or graph
    return graph


def _as_numbers(graph: Graph, key: str) -> Graph | None:
    """A place that is itself a number, as in `tokens[position]`, is named by its count."""
    port, readers = graph.inputs[key], graph.consumers()
    places = {port: np.arange(port.size, dtype=np.int32).reshape(port.shape)}
    picks: dict[Tensor, str] = {}
    for whole in (reached := [port]):
        for op in readers[whole]:
            if op.kind not in REARRANGING or op.operands[OPERATIONS[op.kind].data] is not whole:
                return None
            if any(each.data is None for each in op.operands if each is not whole):
                if op.output.size > 1:
                    return None
                picks[op.output] = f"{key}[#{len(picks)}]"
                continue
            operands = [places[whole] if each is whole else each.data for each in op.operands]
            made = OPERATIONS[op.kind].reference(with_defaults(op), *operands)
            places.update(zip(op.outputs, made if isinstance(made, list) else [made], strict=True))
            reached += [each for each in op.outputs if each.size > 1]
            picks |= {t: f"{key}[{places[t].item()}]" for t in op.outputs if t.size == 1}
    out = Builder()
    ports = {name: out.input([1], port.dtype) for name in picks.values()}
    numbers = {old: out.reshape(ports[name], old.shape) for old, name in picks.items()}
    shaping = out.finish({}, {str(n): each for n, each in enumerate(numbers.values())}).ops
    inputs = {name: each for name, each in graph.inputs.items() if name != key} | ports
    outputs = {name: t for name, t in graph.outputs.items() if t not in places | picks}
    return substitute(Graph(inputs, outputs, (*shaping, *graph.ops)), numbers, ())


def _as_halves(graph: Graph, key: str) -> Graph | None:
    """Appends are made again on halves, if the words are only ever appended to and unpacked."""
    port, out = graph.inputs[key], Builder()
    halves = {port: out.input([2 * port.size], "float16")}
    values: dict[Tensor, Tensor] = {}

    def doubled(tensor: Tensor, like: Tensor) -> Tensor:
        return out.reshape(tensor, (*like.shape[:-1], 2 * like.shape[-1]))

    def appended(op: Op) -> Tensor:
        whole, update, start = (values.get(each, each) for each in op.operands)
        update = doubled(out.op("BITCAST", update, dtype="float16"), update)
        start = out.op("MUL", start, np.array([*[1] * (whole.rank - 1), 2], np.int32))
        return out.op(APPEND, doubled(halves[whole], whole), update, start)

    if key not in graph.outputs:
        return None
    for op in graph.ops:
        out.spans, out.steps = op.spans, op.steps
        if halves.keys().isdisjoint(op.operands):
            values.update(zip(op.outputs, out.adopt(op, op.inputs_through(values)), strict=True))
        elif op.kind == "RESHAPE":
            halves[op.output] = halves[op.operands[0]]
        elif op.kind == APPEND and op.operands[0] in halves:
            halves[op.output] = appended(op)
        elif op.kind == "BITCAST" and op.output.dtype == "float16":
            values[op.output] = out.reshape(halves[op.operands[0]], op.output.shape)
        else:
            return None
    outputs = {name: values.get(t, t) for name, t in graph.outputs.items()}
    if graph.outputs[key] not in halves:
        return None
    outputs[key] = out.reshape(halves[graph.outputs[key]], halves[port].shape)
    return out.finish({**graph.inputs, key: halves[port]}, outputs)
