"""Kernels that work on vec4s, on tensors that are not a whole number of them."""

import numpy as np
import pytest

import nxpu
from lowering.fuse import optimize
from lowering.graph.builder import Builder
from lowering.graph.evaluate import evaluate
from tests.support.command import Model, assert_close, floats

BROADCAST = """
@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<vec4f>;
fn at(n: u32) -> f32 { return a[n % (ROWS * COLUMNS)] + b[PICK]; }
@compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
  y[id.x] = vec4f(at(4 * id.x), at(4 * id.x + 1), at(4 * id.x + 2), at(4 * id.x + 3));
}"""
SQUASH = """
@group(0) @binding(0) var<storage, read> x: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> y: array<vec4f>;
@compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
  y[id.x] = tanh(x[id.x]) * x[id.x];
}"""


def added(rows, columns, pick):
    """Adds, squashes, and keeps only the elements that are meant."""
    pipeline, size = nxpu.Pipeline(outputs=["y"]), rows * columns
    source = BROADCAST.replace("PICK", pick).replace("ROWS", f"{rows}u")
    source = source.replace("COLUMNS", f"{columns}u")
    pipeline.dispatch(nxpu.Source(source), -(-size // 4), bind={"y": "sum"})
    pipeline.clear(nxpu.Range("padded", 0, 4 * size + 12))
    pipeline.copy(nxpu.Range("sum", 0, 4 * size), "padded")
    pipeline.dispatch(nxpu.Source(SQUASH), -(-size // 4), bind={"x": "padded", "y": "squashed"})
    pipeline.copy(nxpu.Range("squashed", 0, 4 * size), "y")
    return Model(nxpu.compile(pipeline).model)


@pytest.mark.parametrize(("rows", "columns"), [(2, 18), (4, 7), (5, 7), (3, 3)])
@pytest.mark.parametrize("axis", [0, 1])
def test_lanes_that_cut_across_rows_leave_no_trace(rows, columns, axis):
    model = added(rows, columns, "n % COLUMNS" if axis else "n / COLUMNS % ROWS")
    a, b = floats(rows, columns), floats(*((columns,) if axis else (rows, 1)))
    assert_close(model(a=a, b=b)["y"], np.tanh(a + b) * (a + b))
    assert [op for op in model.ops if op not in ("RESHAPE", "DELEGATE")] == ["ADD", "TANH", "MUL"]


def test_lanes_with_another_pattern_keep_it():
    a, b = floats(2, 18), floats(18)
    total = a.ravel() + b[np.arange(36) ** 2 % 18]
    model = added(2, 18, "n * n % COLUMNS")
    assert_close(model(a=a, b=b[: model.inputs["b"]["shape"].prod()])["y"], np.tanh(total) * total)


@pytest.mark.parametrize(("rows", "kinds"), [([1, 2], {"SLICE"}), ([2, 1], {"PAD", "GATHER"})])
def test_constant_indices_in_a_run_leave_the_rest_of_a_buffer_behind(rows, kinds):
    builder, values = Builder(), floats(4, 3)
    x = builder.input(values.shape, name="x")
    picked = builder.op("GATHER", builder.op("PAD", x, [[0, 12], [0, 0]]), rows)
    graph = optimize(builder.finish({"x": x}, {"y": picked}), fixed_shapes=["x"])
    assert {op.kind for op in graph.ops} == kinds
    assert_close(evaluate(graph, {"x": values})["y"], values[rows])
