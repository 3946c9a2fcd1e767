"""Devices as judges. A profile with a rule taken out stands for a fault that nobody has met yet."""

from dataclasses import replace

import numpy as np
import pytest

from grammar.diagnostics import Span, Unsupported
from lowering.devices.fit import accepted, fit
from lowering.devices.judging.comparison import difference
from lowering.devices.judging.judge import Judge
from lowering.devices.profile import Scope, Support
from lowering.devices.samples import draw
from lowering.devices.targets import Targets
from lowering.emit import DEFAULT_SIGNATURE, serialize
from lowering.graph.evaluate import evaluate
from lowering.runtimes.backends import attempt
from lowering.runtimes.engines import gpu
from tests.support.devices import chain, grid, installed, targets
from tests.support.graphs import Sketch, kinds

CREDULOUS = (Support(Scope(None, frozenset(), range(9)), None, ""),)


def judged(graph, devices):
    def write(placements):
        return serialize({key: each.graph for key, each in placements.items()})

    judge = Judge(
        {DEFAULT_SIGNATURE: fit(graph, devices).placement}, write, {DEFAULT_SIGNATURE: {}}
    )
    judge.run()
    return judge.placements[DEFAULT_SIGNATURE], [note.message for note in judge.notes]


def alone(profile, **options):
    host = targets("cpu").host
    return Targets((profile,) if profile.kind == "cpu" else (profile, host), host, **options)


def on_device(tool, graph, feeds):
    return attempt(tool, "", serialize(graph), [(DEFAULT_SIGNATURE, feeds)]).outputs[0]["y0"]


def test_a_wrong_op_on_the_gpu_is_found_and_rewritten_with_all_like_it():
    s = Sketch()
    first, second = s.normal(9, 5), s.normal(9, 5)
    graph = s.done(s.TANH(s.MUL(s.ABS(s.MUL(s.NEG(s.x(9, 5)), first)), second)))
    placement, notes = judged(graph, alone(replace(installed("gpu"), limits=())))
    (repair,) = [note for note in notes if "rewritten" in note]
    assert repair.startswith("MUL rewritten as") and "gives wrong values" in repair
    assert placement.verdicts["gpu"].status == "run"
    expected = np.tanh(np.abs(s.feeds["x0"] * first) * second)
    np.testing.assert_allclose(on_device("gpu", placement.graph, s.feeds), expected, atol=1e-4)


def test_scales_that_micro_ignores_are_found_and_moved():
    s = Sketch()
    codes, scales = s.random.integers(-9, 9, (4, 6), np.int8), s.positive(4)
    graph = s.done(s.ADD(s.x(4, 6), s.DEQUANTIZE(s.constant(codes, grid(scales)))))
    placement, _ = judged(graph, alone(replace(installed("micro"), limits=())))
    expected = s.feeds["x0"] + codes * scales[:, None]
    np.testing.assert_allclose(on_device("micro", placement.graph, s.feeds), expected, atol=1e-5)


@pytest.mark.parametrize("device", ["micro", "openvino"])
def test_an_op_with_no_right_form_fails_at_its_line(device):
    s = Sketch()
    x = s.TANH(s.x(6))
    s.spans = (Span("k.wgsl", 7, 3),)
    angle = s.ATAN2(x, s.x(6))
    s.spans = ()
    with pytest.raises(Unsupported, match="first op at fault is this ATAN2") as caught:
        judged(s.done(s.ABS(angle)), alone(replace(installed(device), support=CREDULOUS)))
    assert caught.value.diagnostic.span.line == 7


@pytest.mark.parametrize("device", ["ethos-u55", "qualcomm"])
def test_an_op_that_the_real_compiler_leaves_fails_require_npu(device):
    s = Sketch()
    graph = s.done(s.ATAN2(s.TANH(s.x(6)), s.x(6)))
    profile = replace(installed(device), support=CREDULOUS, limits=())
    placement, _ = judged(graph, alone(profile, require_npu=True))
    assert placement.verdicts[device].status == "compiled"
    with pytest.raises(Unsupported, match="ATAN2.*leaves this op to the CPU"):
        accepted(placement)


def test_the_cpu_beside_an_npu_is_judged_on_its_own_ops():
    installed("micro"), installed("ethos-u55")
    s = Sketch()
    x = s.fed(s.random.integers(-128, 128, (4, 8), np.int8), grid(0.05))
    graph = s.done(s.SIN(s.DEQUANTIZE(s.GELU(x, quantization=grid(0.05)))))
    placement, _ = judged(graph, targets("ethos-u55"))
    assert kinds(placement.graph) == ["GELU", "DEQUANTIZE", "SIN"]
    assert {name: each.status for name, each in placement.verdicts.items()} == {
        "ethos-u55": "compiled",
        "cpu": "run",
    }


def test_a_device_that_is_not_installed_is_only_predicted(monkeypatch):
    monkeypatch.setattr(gpu, "SWIFTSHADER", [])
    monkeypatch.delenv(gpu.DRIVER_VARIABLE, raising=False)
    placement, (note,) = judged(chain("TANH"), targets("gpu"))
    assert placement.verdicts["gpu"].status == "predicted"
    assert "only predicted" in note and "Vulkan" in note


def test_a_jump_excuses_a_difference_only_where_rounding_could_cross_it():
    s = Sketch()
    graph = s.done(s.FLOOR(s.MUL(s.fed(np.float32([0.3, 1.0, 0.55])), 10.0)))
    expected = evaluate(graph, s.feeds)
    assert not difference(graph, s.feeds, expected, {"y0": np.float32([2, 9, 5])})
    assert "element 2" in difference(graph, s.feeds, expected, {"y0": np.float32([3, 10, 4])})


def test_samples_keep_indices_in_range_and_roots_defined():
    s = Sketch()
    graph = s.done(s.SQRT(s.GATHER(s.x(5, 3), s.fed(np.zeros(40, np.int32)))))
    (feeds,) = draw(graph, {})
    assert feeds["x0"].min() >= 0 and 1 < feeds["x1"].max() < 5
