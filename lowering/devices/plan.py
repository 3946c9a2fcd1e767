"""A placement as separate models, and the plan that says how to run them in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grammar.frozen import frozen
from lowering.devices.partition import Partition
from lowering.devices.placement import Placement
from lowering.devices.report import device_records, transfer_record
from lowering.emit import tensor_names
from lowering.graph.edit import part, reshape_op
from lowering.graph.ir import Graph, Op, Tensor
from lowering.launch.tables import Table

SCHEMA_VERSION = 1


@frozen
class Step:
    """A model whose signature has these keys. A key is the name of a tensor of the plan."""

    device: str
    model: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@frozen
class Plan:
    """`inputs` and `outputs` give the tensor behind each key of the whole model's signature."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    steps: tuple[Step, ...]


def split(placement: Placement, stem: str) -> tuple[dict[str, Any], dict[str, Graph]]:
    """The plan as JSON, and the graph of each partition by file name."""
    graph, names = placement.graph, tensor_names(placement.graph)
    partitions = placement.partitions or (Partition(placement.targets.profiles[0].name, ()),)
    files = [f"{stem}.{position}.{each.device}.tflite" for position, each in enumerate(partitions)]
    models = dict(zip(files, _pieces(graph, partitions, names), strict=True))
    steps = [
        {"device": each.device, "model": file, "inputs": [*g.inputs], "outputs": [*g.outputs]}
        for each, (file, g) in zip(partitions, models.items(), strict=True)
    ]
    plan = {
        "schema_version": SCHEMA_VERSION,
        "devices": device_records(placement),
        "inputs": {key: names[tensor] for key, tensor in graph.inputs.items()},
        "outputs": {key: names[tensor] for key, tensor in graph.outputs.items()},
        "partitions": steps,
        "transfers": [transfer_record(transfer, names) for transfer in placement.transfers],
    }
    return plan, models


def _pieces(
    graph: Graph, partitions: Sequence[Partition], names: Mapping[Tensor, str]
) -> list[Graph]:
    """The last piece also has the model's ends that no op touches, so that none is lost."""
    groups = [[graph.ops[index] for index in each.ops] for each in partitions]
    read = [dict.fromkeys(part(ops, ()).inputs.values()) for ops in groups]
    wanted = {*graph.outputs.values(), *(tensor for tensors in read for tensor in tensors)}
    results = [[t for op in ops for t in op.outputs if t in wanted] for ops in groups]
    produced = graph.producers()
    loose = [tensor for tensor in graph.outputs.values() if tensor not in produced]
    unread = [tensor for tensor in graph.inputs.values() if tensor not in wanted]
    read[-1].update(dict.fromkeys(tensor for tensor in (*loose, *unread) if tensor.data is None))
    results[-1] += loose
    return [
        Graph({names[t]: t for t in inputs}, {names[t]: t for t in outputs}, _copying(ops, outputs))
        for inputs, outputs, ops in zip(read, results, groups, strict=True)
    ]


def _copying(ops: Sequence[Op], outputs: Sequence[Tensor]) -> tuple[Op, ...]:
    """XNNPACK fails on dequantized weights that are a model's output, so those are copied out."""
    leaving, copied = set(outputs), []
    for op in ops:
        if op.kind == "DEQUANTIZE" and op.operands[0].data is not None and op.output in leaving:
            weights = Tensor(op.output.shape, op.output.dtype)
            copied += [replace(op, outputs=(weights,)), reshape_op(weights, op.output)]
        else:
            copied.append(op)
    return tuple(copied)


def parse_plan(table: Table) -> Plan:
    """Refuses a plan in which a device reads a tensor that is not there by then."""
    table.expect_version("schema_version", SCHEMA_VERSION)
    inputs, outputs = (
        {key: side.string(key) for key in side.items}
        for side in (table.table("inputs"), table.table("outputs"))
    )
    transfers = {
        tuple(row.string(key) for key in ("tensor", "from", "to"))
        for row in table.rows("transfers")
    }
    given = set(inputs.values())
    home: dict[str, str] = {}
    steps = []
    for row in table.rows("partitions"):
        device = row.string("device")
        step = Step(device, row.string("model"), row.strings("inputs"), row.strings("outputs"))
        for name in (name for name in step.inputs if name not in given):
            if name not in home:
                raise row.error("inputs", f"no earlier partition computes `{name}`")
            if home[name] != device and (name, home[name], device) not in transfers:
                route = f"from {home[name]} to {device}"
                raise row.error("inputs", f"no transfer brings `{name}` {route}")
        home.update(dict.fromkeys(step.outputs, device))
        steps.append(step)
    if not outputs:
        raise table.error("outputs", "the plan has none")
    if lacking := set(outputs.values()) - home.keys():
        raise table.error("outputs", f"no partition computes `{min(lacking)}`")
    if unread := given - {name for step in steps for name in step.inputs}:
        raise table.error("inputs", f"no partition reads `{min(unread)}`")
    return Plan(inputs, outputs, tuple(steps))


def unchecked_devices(table: Table) -> list[str]:
    devices = table.rows("devices")
    return [device.string("name") for device in devices if device.items.get("checked") is not True]
