"""Values move between steps by byte range. Each model is compared with NumPy."""

from functools import reduce

import numpy as np
import pytest

import nxpu
from lowering.compiler.steps import classifier, lifter
from nxpu import Pipeline, Range, Source
from tests.support.command import Model, assert_close, floats
from tests.support.kernels import ADD, BUMP, LOOKUP, MATMUL, PLACE, SCALE, kernel

X = floats(6)


def scale(pipeline, source, target, gain, count=6):
    bind = {"x": source, "y": target}
    pipeline.dispatch(Source(SCALE), params={"n": count, "gain": gain}, bind=bind)


def place(pipeline, source, target, at, count=6):
    pipeline.dispatch(Source(PLACE), params={"n": count, "at": at}, bind={"x": source, "y": target})


def compiled(*pipelines, **options):
    result = nxpu.compile(*pipelines, **options)
    assert not warnings(result)
    return Model(result.model)


def warnings(result):
    return [each for each in result.diagnostics if each.level == "warning"]


def refusal(pipeline, **options):
    with pytest.raises(nxpu.CompileError) as caught:
        nxpu.compile(pipeline, **options)
    return caught.value.diagnostic.message


def test_ping_pong_leaves_only_the_last_result():
    pipeline = Pipeline()
    scale(pipeline, "x", "a", 2)
    scale(pipeline, "a", "b", 3)
    scale(pipeline, "b", "a", 5)
    outputs = compiled(pipeline)(x=X)
    assert list(outputs) == ["a"]
    assert_close(outputs["a"], 30 * X)


def test_ranges_of_an_arena():
    pipeline = Pipeline(outputs=["y"])
    scale(pipeline, "x", Range("arena", 256, 24), 2)
    scale(pipeline, "x", Range("arena", 280, 24), 3)
    straddling, first = Range("arena", 268), Range("arena", 256, 24)
    pipeline.dispatch(Source(ADD), params={"n": 6}, bind={"a": straddling, "b": first})
    assert_close(compiled(pipeline)(x=X)["y"], np.r_[2 * X[3:], 3 * X[:3]] + 2 * X)


def test_a_partial_write_keeps_what_an_earlier_step_wrote():
    pipeline = Pipeline()
    scale(pipeline, "x", "y", 2)
    place(pipeline, "x", "y", at=2, count=3)
    place(pipeline, "x", "y", at=8, count=1)
    assert_close(compiled(pipeline)(x=X)["y"], np.r_[2 * X[:2], X[:3], 2 * X[5], 0, 0, X[0]])


def test_a_partial_write_keeps_the_input_that_the_same_step_reads():
    pipeline = Pipeline()
    place(pipeline, Range("arena", 16), "arena", at=2, count=2)
    assert_close(compiled(pipeline)(arena=X)["arena"], X[[0, 1, 4, 5, 4, 5]])


def test_a_buffer_is_reused_with_another_type():
    pipeline = Pipeline(outputs=["bits"])
    scale(pipeline, "x", "scratch", 2)
    shift = kernel("if (i < 6u) { y[i] = x[i] >> 23u; }", "", "x:u32 y:u32!")
    pipeline.dispatch(Source(shift), bind={"x": "scratch", "y": "bits"})
    assert list(compiled(pipeline)(x=X)["bits"]) == list((2 * X).view(np.uint32) >> 23)


def test_copies_and_clears():
    pipeline = Pipeline(outputs=["y"])
    pipeline.copy(Range("x", 8, 16), "y")
    pipeline.copy(Range("w", 4, 8), Range("y", 16))
    pipeline.clear(Range("y", 4, 4))
    pipeline.dispatch(Source(BUMP), params={"n": 6})
    model = compiled(pipeline, weights={"w": np.float32([7, 8, 9])})
    assert_close(model(x=X)["y"], np.r_[X[2], 0, X[4:], 8, 9] + 1)


def test_a_cleared_buffer_is_no_input():
    pipeline = Pipeline()
    pipeline.clear("y")
    pipeline.dispatch(Source(BUMP), params={"n": 3})
    pipeline.dispatch(Source(ADD), params={"n": 3}, bind={"a": "y", "y": "sum"})
    assert_close(compiled(pipeline)(b=X[:3])["sum"], X[:3] + 1)


def test_an_input_is_as_large_as_all_that_is_read_of_it():
    pipeline = Pipeline()
    scale(pipeline, Range("x", 12), "late", 2, count=3)
    scale(pipeline, "x", "early", 3, count=2)
    outputs = compiled(pipeline)(x=X)
    assert_close(np.r_[outputs["early"], outputs["late"]], np.r_[3 * X[:2], 2 * X[3:]])


def test_weights_are_bound_by_range():
    weights, pipeline = floats(12), Pipeline()
    bind = {"a": "x", "b": Range("all", 24, 24)}
    pipeline.dispatch(Source(MATMUL), params={"m": 2, "k": 3, "n": 2}, bind=bind)
    model = compiled(pipeline, weights={"all": weights})
    assert_close(model(x=X)["c"], X.reshape(2, 3) @ weights[6:].reshape(3, 2))


@pytest.mark.parametrize("position", [0, 3])
def test_state_is_updated_at_a_dynamic_position(position):
    pipeline, cache = Pipeline(), floats(5)
    place(pipeline, "x", "cache", at="position", count=2)
    model = compiled(pipeline, inout=["cache"], shapes={"cache": [5]}, dynamic={"position": 3})
    expected = np.r_[cache[:position], X[:2], cache[position + 2 :]]
    assert_close(model(x=X[:2], cache=cache, position=position)["cache"], expected)


def test_a_table_takes_its_size_from_the_step_that_wrote_it():
    pipeline = Pipeline()
    scale(pipeline, "x", "table", 2)
    pipeline.dispatch(Source(LOOKUP), params={"n": 2})
    assert_close(compiled(pipeline)(x=X, rows=[5, 1])["y"], 2 * X[[5, 1]])


@pytest.mark.parametrize("weights", [{}, {"p": np.float32([100])}])
def test_a_uniform_that_an_earlier_step_writes_is_read_from_its_buffer(weights):
    pipeline = Pipeline(outputs=["y"])
    scale(pipeline, "x", "p", 2, count=1)
    pipeline.dispatch(Source(kernel("if (i < 6u) { y[i] = x[i] * p.gain; }", "gain: f32")))
    assert_close(compiled(pipeline, weights=weights)(x=X)["y"], 2 * X[0] * X)


def test_each_pipeline_is_a_signature_and_weights_are_shared():
    weights, pipelines = floats(64, 64), [Pipeline("one"), Pipeline("four")]
    for rows, pipeline in zip((1, 4), pipelines, strict=True):
        pipeline.dispatch(Source(MATMUL), params={"m": rows, "k": 64, "n": 64})
    data = nxpu.compile(*pipelines, weights={"b": weights}).model
    assert len(data) < 1.5 * weights.nbytes
    for rows, name in (1, "one"), (4, "four"):
        a = floats(rows, 64)
        assert_close(Model(data, name)(a=a)["c"], a @ weights)


def test_identical_steps_are_lifted_once(monkeypatch):
    lifted = counted(monkeypatch, lifter, "lift")
    pipeline = Pipeline()
    for index in range(20):
        scale(pipeline, f"x{index}", f"x{index + 1}", -1 if index else 2)
    assert_close(compiled(pipeline)(x0=X)["x20"], -2 * X)
    assert len(lifted) == 2


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


def test_steps_with_other_weights_are_lowered_once_even_in_other_signatures(monkeypatch):
    lifts = counted(monkeypatch, lifter, "lift")
    classifications = counted(monkeypatch, classifier, "classify")
    weights = {f"w{index}": floats(8, 8) for index in range(6)}
    pipelines = {"one": Pipeline("one"), "two": Pipeline("two")}
    for index, name in enumerate(["one"] * 3 + ["two"] * 3):
        bind = {"a": f"x{index % 3}", "b": f"w{index}", "c": f"x{index % 3 + 1}"}
        pipelines[name].dispatch(Source(MATMUL), params={"m": 2, "k": 8, "n": 8}, bind=bind)
    data = nxpu.compile(*pipelines.values(), weights=weights).model
    x, w = floats(2, 8), list(weights.values())
    assert_close(Model(data, "one")(x0=x)["x3"], x @ w[0] @ w[1] @ w[2])
    assert_close(Model(data, "two")(x0=x)["x3"], x @ w[3] @ w[4] @ w[5])
    assert (len(lifts), len(classifications)) == (1, 1)


def with_weights(body, type_="f32"):
    return Source(f"""
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> v: array<{type_}>;
@group(0) @binding(2) var<storage, read> w: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(8) fn main(@builtin(local_invocation_index) i: u32) {{ {body} }}""")


def repeated(kernel, x, weights):
    """Each result of `kernel` for a list of `v` and `w`. Unverified, so that the test decides."""
    pipeline, named = Pipeline(), {}
    for index, (v, w) in enumerate(weights):
        pipeline.dispatch(kernel, 1, bind={name: f"{name}{index}" for name in "vwy"})
        named |= {f"v{index}": v, f"w{index}": w}
    results = Model(nxpu.compile(pipeline, weights=named, verify="none").model)(x=x)
    return [results[f"y{index}"] for index in range(len(weights))]


def test_weights_that_happen_to_be_equal_in_the_first_step_stay_apart():
    kernel = with_weights("y[i] = x[i] * v[i] + w[i] * (v[0] - 1.0) + 1.0;")
    x, ones = floats(8), np.ones(8, np.float32)
    weights = [(ones, ones), (floats(8), floats(8)), (floats(8), ones)]
    for y, (v, w) in zip(repeated(kernel, x, weights), weights, strict=True):
        assert_close(y, x * v + w * (v[0] - 1) + 1)


def test_a_repeated_step_with_an_infinite_weight_is_classified_again():
    kernel = with_weights("""var sum = 0.0;
        for (var k = 0u; k < i; k++) { sum += x[k] * v[i]; }
        y[i] = sum + w[0];""")
    x, zero = np.abs(floats(7)) + 1, np.zeros(1, np.float32)
    weights = [(floats(8), zero), (np.full(8, np.inf, np.float32), zero), (floats(8), zero)]
    for y, (v, _) in zip(repeated(kernel, x, weights), weights, strict=True):
        np.testing.assert_allclose(y.ravel(), [0, *(np.cumsum(x) * v[1:])], 1e-5, 1e-5)


def test_repeated_packed_weights_each_get_their_own_form(monkeypatch):
    classifications = counted(monkeypatch, classifier, "classify")
    body = """var sum = 0.0;
        for (var k = 0u; k < 80u; k++) {
            sum += x[k] * f32(extractBits(v[i * 20u + k / 4u], 8u * (k % 4u), 8u)) * w[i];
        }
        y[i] = sum;"""
    # More bytes than a table of sizes may have, since a step is lifted for each such table.
    random, x = np.random.default_rng(0), floats(80) / 64
    codes = [random.integers(-most, most, (8, 80), np.int8) for most in (127, 7, 127)]
    weights = list(zip(codes, [np.abs(floats(8)), floats(8), -np.abs(floats(8))], strict=True))
    results = repeated(with_weights(body, "i32"), x, [(v.tobytes(), w) for v, w in weights])
    for y, (v, w) in zip(results, weights, strict=True):
        assert_close(y, v @ x * w)
    assert len(classifications) == 1


def test_a_repeated_loop_reads_its_own_weights():
    kernel = with_weights("""var h = x[i];
        for (var k = 0u; k < 300u; k++) { h = sin(h * v[k] * 0.1) + w[i]; }
        y[i] = h;""")
    x, weights = floats(8), [(floats(300), floats(8)) for _ in range(2)]
    for y, (v, w) in zip(repeated(kernel, x, weights), weights, strict=True):
        assert_close(y, reduce(lambda h, factor, w=w: np.sin(h * factor * 0.1) + w, v, x))


def test_reading_what_nothing_wrote_is_a_warning():
    pipeline = Pipeline()
    scale(pipeline, "x", "half", 1, count=3)
    scale(pipeline, "half", "y", 2)
    result = nxpu.compile(pipeline)
    (warning,) = warnings(result)
    assert "step 2" in warning.message and "bytes 12 to 24 of `half`" in warning.message
    assert "inout" in warning.help
    assert_close(Model(result.model)(x=X[:3])["y"], np.r_[2 * X[:3], 0, 0, 0])


def test_an_unused_weight_is_a_warning():
    pipeline = Pipeline()
    pipeline.dispatch(Source(ADD), params={"n": 6}, bind={"b": "bias"})
    (warning,) = warnings(nxpu.compile(pipeline, weights={"bais": X}))
    assert (warning.message, warning.help) == (
        "no step uses the weight `bais`",
        "did you mean `bias`?",
    )


@pytest.mark.parametrize(
    ("source", "params", "cause"),
    [
        (SCALE, {}, "no value for `n`"),
        (LOOKUP, {"n": 2}, "the size of `table` is needed"),
        (kernel("y[i] = x[i];", ""), {}, "nothing in the kernel bounds the dispatch along x"),
        (kernel("y[0] = K;", "", size="1", more="override K: f32;"), {}, "the override `K`"),
    ],
)
def test_a_manifest_assumes_nothing(source, params, cause):
    pipeline = Pipeline()
    pipeline.dispatch(Source(source), params=params)
    message = refusal(pipeline)
    assert message.startswith("step 1 (kernel.wgsl): ") and cause in message


def test_a_written_binding_must_not_alias_another():
    pipeline = Pipeline()
    scale(pipeline, "x", Range("x", 8), 2)
    assert "bound to the same bytes of `x`" in refusal(pipeline)


def test_a_far_offset_is_refused_without_filling_the_gap():
    pipeline = Pipeline()
    scale(pipeline, "x", Range("y", 1 << 32), 2)
    assert "the limit is" in refusal(pipeline)


def test_an_output_must_be_written():
    pipeline = Pipeline(outputs=["x"])
    scale(pipeline, "x", "y", 2)
    assert "no step writes it" in refusal(pipeline)
