import itertools
import json

import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.emit import serialize
from lowering.quantize.mixing.cut import source_side
from lowering.quantize.plan_file import plan_json, read_plan
from lowering.quantize.settings import Settings
from lowering.quantize.stage import quantize
from tests.support.networks import NETWORKS, ROWS
from tests.support.quantized import float_tensors, network, weights


def offset_between_layers(b, x):
    """Only the ADD and the SUB need more than eight bits."""
    hidden = b.op("FULLY_CONNECTED", x, weights(32, 20), weights(32))
    hidden = b.op("SUB", b.op("ADD", b.op("TANH", hidden), 300.0), 300.0)
    return b.op("FULLY_CONNECTED", hidden, weights(256, 32), weights(256))


NET = network(offset_between_layers, x=ROWS)


def types(graph, kind):
    return [(op.output.dtype, op.operands[-2].dtype) for op in graph.ops if op.kind == kind]


@pytest.mark.parametrize("seed", range(5))
def test_the_cut_is_the_least_of_all(seed):
    random = np.random.default_rng(seed)
    edges = {
        pair: random.exponential()
        for pair in itertools.permutations(range(8), 2)
        if random.random() < 0.4
    }

    def weight(side):
        return sum(each for (a, b), each in edges.items() if a in side and b not in side)

    sides = ({0, *some} for n in range(7) for some in itertools.combinations(range(2, 8), n))
    assert weight(source_side(edges, 0, 1)) == pytest.approx(min(map(weight, sides)))


def test_only_the_ops_that_need_it_are_widened():
    graph = NET.quantized(target_snr=25).graph
    assert types(graph, "FULLY_CONNECTED") == [("int8", "int8")] * 2
    assert [op.kind for op in graph.ops if op.output.dtype == "int16"][-2:] == ["ADD", "SUB"]
    assert NET.worst_decibels(graph) > 25 and float_tensors(graph) == []


def test_a_low_target_is_met_with_int4_weights():
    graph = NET.quantized(target_snr=12).graph
    assert ("int8", "int4") in types(graph, "FULLY_CONNECTED")
    assert NET.worst_decibels(graph) > 12


def test_no_type_is_chosen_that_sends_an_op_to_a_later_device():
    def ranks(graph):
        refused = {"FULLY_CONNECTED": "int4", "TANH": "int16"}
        return {op: any(t.dtype == refused.get(op.kind) for t in op.operands) for op in graph.ops}

    for target in (12, 70):
        settings = Settings("int8", calibration=NET.samples(24), target_snr=target)
        assert not any(ranks(quantize(NET.graph, settings, ranks=ranks).graph).values())
        assert any(ranks(quantize(NET.graph, settings).graph).values())


@pytest.mark.parametrize("name", NETWORKS)
def test_any_mixture_of_types_stays_close(name, tmp_path):
    net, random = NETWORKS[name], np.random.default_rng(0)
    (path := tmp_path / "plan.json").write_text(plan_json({"": {}}))
    entries = net.quantized(plan=read_plan(path), count=16, method="minmax").plan
    mixed = {
        op: {"activations": str(random.choice(["int8", "int16"]))}
        for op in entries
        if "activations" in entries[op]
    }
    path.write_text(plan_json({"": mixed}))
    assert net.worst_decibels(net.quantized(plan=read_plan(path), method="minmax").graph) > 26


def test_a_plan_gives_the_same_model_and_can_be_edited(tmp_path):
    found, path = NET.quantized(target_snr=25), tmp_path / "plan.json"
    path.write_text(plan_json({"": found.plan}))
    assert serialize(NET.quantized(plan=read_plan(path)).graph) == serialize(found.graph)
    contents = json.loads(path.read_text())
    contents["signatures"][""][-1]["activations"] = "int16"
    path.write_text(json.dumps(contents))
    edited = NET.quantized(plan=read_plan(path)).graph
    assert types(edited, "FULLY_CONNECTED") == [("int8", "int8"), ("int16", "int8")]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"op": "TANH 2", "activations": "int8"}, "no op `TANH 2`"),
        ({"op": "TANH 1", "weights": "int4"}, "with a choice of weights"),
        ({"op": "TANH 1", "activations": "f16"}, "must be int8 or int16"),
        ({"op": "TANH 1", "activation": "int8"}, "unknown key `activation`"),
        ("TANH 1", 'entry 1 has no "op"'),
    ],
)
def test_a_wrong_plan_is_refused_with_the_cause(tmp_path, entry, message):
    (path := tmp_path / "plan.json").write_text(
        json.dumps({"format": 1, "signatures": {"": [entry]}})
    )
    with pytest.raises(BadInput, match=message):
        NET.quantized(plan=read_plan(path))
