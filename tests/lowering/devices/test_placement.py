import sys
from dataclasses import replace

import numpy as np
import pytest

from grammar.diagnostics import Unsupported
from lowering.devices import advice
from lowering.devices.fit import fit, remarks
from lowering.devices.placement import place
from lowering.devices.report import placement_report
from lowering.graph.ir import Graph, Op, Tensor
from tests.support.devices import GPU, chain, grid, profile_file, targets, zigzag
from tests.support.graphs import Sketch


def report(graph, *devices, **options):
    return placement_report(place(graph, targets(*devices, **options)))


def warnings(fitted):
    return [note for note in (*fitted.notes, *remarks(fitted.placement)) if note.level == "warning"]


def test_each_op_goes_to_the_first_device_that_takes_it_and_every_reason_is_kept():
    found = report(chain("TANH", "SIN", "CEIL"), f"mediatek,{GPU}")
    assert [(op["device"], op["declined"], op["source"]) for op in found["ops"]] == [
        ("mediatek", {}, "k.wgsl:1"),
        ("gpu", {"mediatek": "it has no SIN"}, "k.wgsl:2"),
        ("cpu", {"mediatek": "it has no CEIL", "gpu": "it has no CEIL"}, "k.wgsl:3"),
    ]
    assert not any(op["fallback"] for op in found["ops"])
    assert report(chain("TANH"), "gpu,mediatek")["ops"][0]["device"] == "gpu"


def test_fallback_is_only_for_a_capable_device_that_is_unavailable():
    found = report(chain("TANH", "SIN", "CEIL"), f"mediatek,{GPU}", off=["mediatek"])
    assert [(op["device"], op["fallback"]) for op in found["ops"]] == [
        *(("gpu", True), ("gpu", False), ("cpu", False))
    ]
    assert found["stats"] == {
        "mediatek": {"dispatched": 0, "fallbacks": 0},
        "gpu": {"dispatched": 2, "fallbacks": 1},
        "cpu": {"dispatched": 1, "fallbacks": 0},
        "failed": 0,
    }
    assert found["total"] == {"dispatched": 3, "fallbacks": 1, "failed": 0}


def test_an_op_that_nobody_takes_is_an_error_with_every_reason():
    graph, devices = chain("TANH", "CEIL"), targets(f"mediatek,{GPU}", off=["cpu"])
    with pytest.raises(Unsupported) as caught:
        fit(graph, devices)
    assert caught.value.diagnostic.message == (
        "no device takes 1 op\n  k.wgsl:2:3: CEIL; not mediatek: it has no CEIL [op]; "
        "not gpu: it has no CEIL [op]; not cpu: it is unavailable [unavailable]"
    )
    assert placement_report(place(graph, devices))["stats"]["failed"] == 1


@pytest.mark.parametrize(
    ("devices", "off", "named"),
    [
        ("mediatek", [], ["SIN"]),
        ("mediatek,gpu,cpu", [], ["SIN"]),
        ("gpu,mediatek", [], ["TANH", "SIN"]),
        ("mediatek", ["mediatek"], ["TANH", "SIN"]),
    ],
)
def test_require_npu_fails_closed(devices, off, named):
    with pytest.raises(Unsupported) as caught:
        fit(chain("TANH", "SIN"), targets(devices, off=off, require_npu=True))
    assert [kind for kind in ("TANH", "SIN") if f": {kind}" in str(caught.value)] == named


def test_require_npu_passes_when_all_is_on_one():
    fitted = fit(chain("TANH", "SQUARE"), targets("mediatek", require_npu=True))
    assert [part.device for part in fitted.placement.partitions] == ["mediatek"]


def test_a_decline_names_the_op_the_line_the_rule_and_the_fix():
    (quantize,) = warnings(fit(chain("TANH"), targets("ethos-u55")))
    assert (quantize.span.line, quantize.message, quantize.help) == (
        1,
        "TANH runs on cpu; not ethos-u55: it takes TANH on int8, uint8, int16, "
        "not on float32 [type]",
        "compile with `--precision int8 --calibration SAMPLES`",
    )
    (level,) = warnings(fit(chain("EXP"), targets("nnapi@27")))
    assert level.help == "`--device nnapi@29` takes it"
    s = Sketch()
    conv = s.done(s.CONV_2D(s.x(1, 5, 5, 2), s.x(3, 2, 2, 2), s.normal(3)))
    (weights,) = warnings(fit(conv, targets("nnapi")))
    assert "(weights: runtime) [constant-filter]" in weights.message
    assert "--weights" in weights.help


def test_a_profile_cannot_claim_control_flow_or_data_dependent_shapes(tmp_path):
    x, shape = Tensor((6,), "float32"), Tensor((2,), "int32")
    own, a, b, c, d = Tensor((1,), "int32"), *(Tensor((6,), "float32") for _ in range(4))
    ops = (
        Op("WHILE", (x,), (a,)),
        Op("SHAPE", (x,), (own,)),
        Op("RESHAPE", (x, own), (b,)),
        Op("RESHAPE", (x, shape), (c,)),
        Op("TANH", (c,), (d,)),
    )
    greedy = profile_file(tmp_path, "greedy", ["WHILE", "SHAPE", "RESHAPE", "TANH"])
    found = report(Graph({"x": x, "shape": shape}, {"a": a, "b": b, "d": d}, ops), greedy)
    assert [op["rules"].get("greedy", {}).get("rule") for op in found["ops"]] == [
        *("control-flow", None, None, "data-dependent-shape", "data-dependent-shape")
    ]


def test_arithmetic_on_shapes_goes_with_the_reshape_unless_something_else_reads_it():
    x, y = (Tensor(shape, "int8", quantization=grid(0.1)) for shape in ((2, 3), (3, 2)))
    shape, turned = Tensor((2,), "int32"), Tensor((2,), "int32")
    ops = (
        Op("SHAPE", (x,), (shape,)),
        Op("REVERSE_V2", (shape, Sketch().constant([0])), (turned,)),
        Op("RESHAPE", (x, turned), (y,)),
    )

    def on_npu(device, **outputs):
        placement = place(Graph({"x": x}, outputs, ops), targets(device))
        return [assignment.on_npu for assignment in placement.assignments]

    assert on_npu("ethos-u55", y=y) == [True, True, True]
    assert on_npu("ethos-u55", y=y, shape=shape) == [False, True, True]
    assert on_npu("mediatek", y=y) == [False, False, True]


def test_half_precision_weights_count_as_constant():
    s = Sketch()
    weights = s.DEQUANTIZE(s.normal(3, 2, 2, 2).astype(np.float16))
    found = report(s.done(s.CONV_2D(s.x(1, 5, 5, 2), weights, s.normal(3))), "nnapi")
    assert [op["device"] for op in found["ops"]] == ["nnapi", "nnapi"]


def test_a_tensor_crosses_once_to_each_device_and_inputs_and_constants_never():
    s = Sketch()
    x = s.x(4, 6)
    shared = s.TANH(s.ADD(x, s.normal(6)))
    graph = s.done(s.SIN(shared), s.COS(shared), s.CEIL(shared), s.POW(x, s.normal(6)))
    found = report(graph, f"mediatek,{GPU}")["transfers"]
    assert [(t["tensor"], t["from"], t["to"], t["bytes"], t["path"]) for t in found] == [
        ("tanh_1", "mediatek", "gpu", 96, "staged"),
        ("tanh_1", "mediatek", "cpu", 96, "direct"),
    ]
    # Each link costs its latency, its own rate of 1,000 bytes a µs, and the host's of 2,000.
    link = 96 / 1000 + 96 / 2000
    assert [t["estimated_us"] for t in found] == pytest.approx([300 + 2 * link, 100 + link])


def test_a_transfer_is_free_only_in_shared_memory_and_otherwise_grows(tmp_path):
    def cost(size, top):
        device = profile_file(tmp_path, "toy", ["TANH"], top=top)
        (transfer,) = report(chain("TANH", "SIN", shape=(size,)), device)["transfers"]
        return transfer["path"], transfer["estimated_us"]

    assert cost(1000, "memory = 'host'") == ("shared", 0)
    assert 0 < cost(1, "")[1] < cost(2, "")[1] < cost(1000, "")[1]


def test_an_island_is_reported_only_if_it_costs_more_than_it_saves():
    def islands(size):
        s = Sketch()
        x = s.CEIL(s.input((size, size)))
        x = s.FULLY_CONNECTED(x, np.zeros((size, size), np.float32), np.zeros(size, np.float32))
        fitted = fit(s.done(s.CEIL(x)), targets("nnapi"))
        return [note.message for note in warnings(fitted) if "island" in note.message]

    assert islands(8) == [
        "the island of FULLY_CONNECTED on nnapi costs an estimated 501 µs to reach and leave, "
        "and saves 0 µs"
    ]
    assert islands(512) == []


def test_more_partitions_than_a_delegate_keeps_are_a_warning():
    def count(*kinds):
        fitted = fit(chain(*kinds), targets(GPU))
        return sum("keeps only 1" in note.message for note in warnings(fitted))

    assert (count("TANH", "CEIL"), count("TANH", "CEIL", "TANH")) == (0, 1)


def test_an_unchecked_profile_says_so():
    fitted = fit(chain("TANH"), targets(f"ethos-u55,{GPU}"))
    notes = [note.message for note in remarks(fitted.placement) if "never checked" in note.message]
    assert notes == ["the profile `gpu` was never checked against its device"]
    devices = placement_report(fitted.placement)["devices"]
    assert [device["checked"] for device in devices] == [True, False, True]


def test_misses_count_the_ops_that_are_off_every_npu():
    graph = chain("TANH", "SIN", "CEIL", "CEIL")
    graph = replace(graph, ops=tuple(replace(op, spans=()) for op in graph.ops))

    def misses(devices):
        return [
            (m.key, m.device, m.fallback, m.count)
            for m in advice.misses(fit(graph, targets(devices)).placement)
        ]

    assert misses(f"mediatek,{GPU}") == [
        ("SIN(float32):op", "mediatek", "gpu", 1),
        ("CEIL(float32):op", "mediatek", "cpu", 2),
    ]
    assert misses("mediatek,nnapi") == [("CEIL(float32):op", "mediatek", "cpu", 2)]
    assert misses("cpu") == []


def test_the_report_does_not_depend_on_object_identity():
    assert report(zigzag()[0], f"mediatek,{GPU}") == report(zigzag()[0], f"mediatek,{GPU}")


def test_the_work_grows_in_proportion_to_the_graph():
    devices = targets(f"mediatek,{GPU}")

    def calls(size):
        graph, events = chain(*("TANH", "SIN", "CEIL", "TANH") * (size // 4)), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            place(graph, devices)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(5000) <= 10.5 * calls(500)
