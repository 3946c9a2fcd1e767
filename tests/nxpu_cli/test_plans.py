import json

import numpy as np
import pytest

from grammar.diagnostics import CompileError
from lowering.compiler.build import plan_files
from lowering.devices.placement import place
from lowering.emit import serialize
from lowering.graph.ir import Graph
from lowering.runtimes import interpreter
from nxpu_cli.running.plans import PlanSession
from tests.support.devices import GPU, grid, targets, zigzag
from tests.support.graphs import Sketch, run_once


def write_plan(folder, graph, devices=f"mediatek,{GPU}"):
    for name, contents in plan_files(place(graph, targets(devices))).items():
        (folder / name).write_bytes(contents)
    return folder / "plan.json"


def contents(outputs):
    return {key: (value.dtype, value.shape, value.tobytes()) for key, value in outputs.items()}


def assert_same_as_unsplit(path, graph, feeds, **options):
    with PlanSession(path, **options) as plan:
        assert contents(plan.run(feeds)) == contents(run_once(serialize(graph), feeds, **options))


def edit(path, change):
    plan = json.loads(path.read_text())
    change(plan)
    path.write_text(json.dumps(plan))


@pytest.mark.parametrize("xnnpack", [True, False])
def test_a_plan_gives_the_bytes_of_the_unsplit_model(tmp_path, xnnpack):
    graph, feeds = zigzag()
    path = write_plan(tmp_path, graph)
    devices = [step["device"] for step in json.loads(path.read_text())["partitions"]]
    assert devices == ["mediatek", "gpu", "mediatek", "cpu", "mediatek"]
    assert_same_as_unsplit(path, graph, feeds, xnnpack=xnnpack)


def test_that_comparison_fails_without_any_one_transfer(tmp_path):
    graph, feeds = zigzag()
    for position in range(5):
        path = write_plan(tmp_path, graph)
        edit(path, lambda plan, n=position: plan["transfers"].pop(n))
        with pytest.raises(CompileError, match="no transfer brings"):
            assert_same_as_unsplit(path, graph, feeds)


def test_that_comparison_fails_with_any_two_neighbours_swapped(tmp_path):
    graph, feeds = zigzag()
    for position in range(4):
        path = write_plan(tmp_path, graph)
        edit(path, lambda p, n=position: p["partitions"].insert(n, p["partitions"].pop(n + 1)))
        with pytest.raises(CompileError, match="no earlier partition computes"):
            assert_same_as_unsplit(path, graph, feeds)


def test_that_comparison_fails_with_crossed_outputs(tmp_path):
    graph, feeds = zigzag()
    path = write_plan(tmp_path, graph)
    edit(path, lambda plan: plan.update(outputs={"y0": "y1", "y1": "y0"}))
    with pytest.raises(AssertionError):
        assert_same_as_unsplit(path, graph, feeds)


@pytest.mark.parametrize("with_ops", [True, False])
def test_ends_that_no_op_touches_and_buffers_updated_in_place(tmp_path, with_ops):
    s = Sketch()
    x, passed, _ = s.x(3), s.x(4), s.x(5)
    outputs = {"copy": passed, "again": passed, "table": s.constant(s.normal(2))}
    if with_ops:
        outputs["x0"] = s.CEIL(s.TANH(x))
    graph = Graph(s.inputs, outputs, s.finish(s.inputs, outputs).ops)
    assert_same_as_unsplit(write_plan(tmp_path, graph), graph, s.feeds)


def test_weights_may_be_dequantized_in_a_partition_of_their_own(tmp_path):
    s = Sketch()
    codes, scales = s.random.integers(-127, 128, (3, 5), np.int8), s.positive(3)
    weights = s.DEQUANTIZE(s.constant(codes, grid(scales)))
    graph = s.done(s.FULLY_CONNECTED(s.x(2, 5), weights, np.zeros(3, np.float32)))
    path = write_plan(tmp_path, graph, "nnapi")
    assert_same_as_unsplit(path, graph, s.feeds, xnnpack=False)
    with PlanSession(path) as plan:
        expected = s.feeds["x0"] @ (codes * scales[:, None]).T
        np.testing.assert_allclose(plan.run(s.feeds)["y0"], expected, rtol=1e-5)


def test_a_plan_has_the_signature_of_the_whole_and_names_unchecked_profiles(tmp_path):
    graph, feeds = zigzag()
    with PlanSession(write_plan(tmp_path, graph)) as plan:
        assert plan.signatures == interpreter.load(serialize(graph))
        assert [note.message.split("`")[1] for note in plan.diagnostics] == ["mediatek", "gpu"]
        assert np.shape(plan.time(feeds, 3)) == (3,)
        with pytest.raises(CompileError, match="takes `x0`, `x1`, but was given `x0`"):
            plan.run({"x0": feeds["x0"]})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda plan: plan.update(schema_version=2), "version 2"),
        (lambda plan: plan.pop("partitions"), "`partitions`: expected a list"),
        (lambda plan: plan.update(transfers=[3]), "entry 1 is not a table"),
        (lambda plan: plan.update(inputs=[]), "`inputs`: expected a table"),
        (lambda plan: plan["inputs"].update(z="z"), "no partition reads `z`"),
        (lambda plan: plan["partitions"].pop(), "no partition computes `y0`"),
        (lambda plan: plan["partitions"][1].update(device=None), "entry 2: `device`"),
        (lambda plan: plan["partitions"][1].update(model="none"), "cannot read"),
        (lambda plan: plan["partitions"][1].update(model="plan.json"), "could not load"),
        (lambda plan: plan["partitions"][1].update(model="output.3.cpu.tflite"), "other inputs"),
    ],
)
def test_a_malformed_plan_is_an_error(tmp_path, change, said):
    path = write_plan(tmp_path, zigzag()[0])
    edit(path, change)
    with pytest.raises(CompileError, match=said):
        PlanSession(path)


def test_a_partition_from_a_build_of_another_size_is_an_error(tmp_path):
    def files(size):
        s = Sketch()
        return plan_files(place(s.done(s.CEIL(s.TANH(s.x(size)))), targets(GPU)))

    stale = {"output.1.cpu.tflite": files(4)["output.1.cpu.tflite"]}
    for name, data in (files(3) | stale).items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(CompileError, match="another type"):
        PlanSession(tmp_path / "plan.json")
