"""A pipeline's check finds the step at fault, and faults in how the steps were joined."""

import numpy as np
import pytest

from grammar.diagnostics import UndefinedResult
from lowering.emit import serialize
from lowering.graph.builder import Builder
from lowering.launch.pipeline import Binding, Clear, Copy
from lowering.verify.pipelines.commands import Dispatch
from lowering.verify.pipelines.whole import verify_pipeline
from lowering.verify.ports import raw
from lowering.verify.results import Mismatch
from tests.support.steps import step_of, wgsl

WEIGHTS = {name: np.arange(8, dtype=np.float32) + at for at, name in enumerate(["w1", "w2"])}
SCALE = step_of(wgsl("y[i] = x[i] * w[i];", "x w y!"))
LOOKUP = step_of(wgsl("y[i] = sqrt(x[ids[i]]);", "x ids:u32 y!"), sizes={"x": 4 * 20})


def graph(build, output="y", **inputs):
    builder = Builder()
    tensors = {
        name: builder.input((count,), "int32" if name == "ids" else "float32", name)
        for name, count in inputs.items()
    }
    return builder.finish(tensors, {output: build(builder, *tensors.values())})


def lookup(b, x, ids):
    return b.op("SQRT", b.op("GATHER", x, ids))


def commands(first=WEIGHTS["w1"], second=WEIGHTS["w2"]):
    """out = [sqrt(table[ids]) * w1 * w2, with its first two cleared], through an arena."""

    def scale(label, weights, **bindings):
        fragment = graph(lambda b, x: b.op("MUL", x, b.constant(weights)), x=8)
        return Dispatch(SCALE, fragment, label, bindings)

    low, high = Binding("arena", 0, 32), Binding("arena", 256, 32)
    return [
        Dispatch(LOOKUP, graph(lookup, x=20, ids=8), "step 1", {"x": Binding("table"), "y": high}),
        scale("step 2", first, x=high, w=Binding("w1"), y=low),
        scale("step 3", second, x=low, w=Binding("w2"), y=high),
        Clear(Binding("arena", 256, 8)),
        Copy(high, Binding("out")),
    ]


def verify(steps, factor):
    whole = graph(
        lambda b, *a: b.op("MUL", lookup(b, *a), b.constant(factor)), "out", table=20, ids=8
    )
    constants = {name: raw(values) for name, values in WEIGHTS.items()}
    return verify_pipeline(steps, serialize(whole), constants=constants)


FOLDED = WEIGHTS["w1"] * WEIGHTS["w2"] * (np.arange(8) >= 2)


def test_a_right_pipeline_passes_on_inputs_in_its_domain(fed):
    verification = verify(commands(), FOLDED)
    assert verification.compared and not verification.warnings
    assert fed[0]["ids"].max() == 19
    assert fed[0]["table"].min() > 0


def test_the_first_wrong_step_is_named():
    with pytest.raises(Mismatch, match="step 2: the model disagrees"):
        verify(commands(first=WEIGHTS["w2"], second=WEIGHTS["w1"]), FOLDED)


def test_a_wrong_repeat_of_a_right_step_is_named():
    wrong = WEIGHTS["w2"] + 1
    with pytest.raises(Mismatch, match="step 3: the model disagrees"):
        verify(commands(second=wrong), WEIGHTS["w1"] * wrong * (np.arange(8) >= 2))


def test_a_forgotten_clear_is_caught():
    with pytest.raises(Mismatch, match="the whole model disagrees.*element 1 "):
        verify(commands(), WEIGHTS["w1"] * WEIGHTS["w2"])


def test_a_race_names_its_step():
    racy = Dispatch(
        step_of(wgsl("y[0] = x[i];")), graph(lambda b, x: b.op("NEG", x), x=8), "step 9"
    )
    with pytest.raises(UndefinedResult, match="step 9: data race"):
        verify_pipeline([racy], serialize(racy.graph))


def test_rounding_may_grow_along_the_chain():
    def shift(amount, **bindings):
        fragment = graph(lambda b, x: b.op("ADD", x, b.constant(np.float32(amount))), x=8)
        return Dispatch(step_of(wgsl(f"y[i] = x[i] + {amount};")), fragment, "step", bindings)

    steps = [shift(512.0, y=Binding("middle")), shift(-511.0, x=Binding("middle"))]
    for amount, is_right in (1.0, True), (1.02, False):
        whole = serialize(shift(amount).graph)
        if is_right:
            assert verify_pipeline(steps, whole).compared
        else:
            pytest.raises(Mismatch, verify_pipeline, steps, whole)


def test_a_step_that_fails_only_at_the_largest_position():
    more = "@group(1) @binding(0) var<uniform> n: u32;"
    builder = Builder()
    inputs = {"x": builder.input((12,), "float32", "x"), "n": builder.input((1,), "int32", "n")}
    short = builder.op("SLICE", inputs["x"], [0], [11])
    fragment = builder.finish(inputs, {"y": builder.op("GATHER", short, inputs["n"])})
    step = step_of(wgsl("y[i] = x[n];", size=1, more=more), dynamic={"n": 11})
    with pytest.raises(Mismatch, match="step 1: the model fails.*out of range"):
        verify_pipeline([Dispatch(step, fragment, "step 1")], serialize(fragment))


def test_unused_fields_of_two_steps_may_share_a_name():
    def negate(type_, **bindings):
        more = f"struct U {{ used: f32, spare: {type_} }} @group(1) @binding(0) var<uniform> u: U;"
        step = step_of(wgsl("y[i] = x[i] * u.used;", more=more), params={"used": -1.0})
        return Dispatch(step, graph(lambda b, x: b.op("NEG", x), x=8), type_, bindings)

    steps = [negate("vec4f", y=Binding("middle")), negate("vec2i", x=Binding("middle"))]
    whole = graph(lambda b, x: b.op("NEG", b.op("NEG", x)), x=8)
    assert verify_pipeline(steps, serialize(whole)).compared


def chained(*stages):
    """Each stage is a body, its buffers, and how its graph is built, on 48 floats each."""
    steps = []
    for number, (body, buffers, build) in enumerate(stages):
        names = [name for name in buffers.split() if name != "y!"]
        bindings = {"x": Binding(f"t{number}")} if number else {}
        bindings |= {"y": Binding(f"t{number + 1}")} if number + 1 < len(stages) else {}
        fragment = graph(build, **dict.fromkeys(names, 48))
        step = step_of(wgsl(body, buffers), (6,))
        steps.append(Dispatch(step, fragment, f"step {number + 1}", bindings))
    return steps


def by(kind, value):
    return lambda b, x: b.op(kind, x, b.constant(np.float32(value)))


@pytest.mark.parametrize(("origin", "is_harmless"), [(0.45, True), (6378.1, False)])
def test_a_shift_may_not_be_fused_with_a_later_scale(origin, is_harmless):
    shift, scale = by("SUB", origin), by("MUL", 37.3)
    steps = chained(
        (f"y[i] = x[i] - {origin};", "x y!", shift), ("y[i] = x[i] * 37.3;", "x y!", scale)
    )
    verify_pipeline(steps, serialize(graph(lambda b, x: scale(b, shift(b, x)), x=48)))
    fused = serialize(graph(lambda b, x: by("SUB", origin * 37.3)(b, scale(b, x)), x=48))
    if is_harmless:
        verify_pipeline(steps, fused)
    else:
        with pytest.raises(Mismatch, match="the whole model disagrees.*own constants"):
            verify_pipeline(steps, fused)


def test_an_input_is_tried_on_what_a_later_step_tests():
    def guarded(b, x):
        is_masked = b.op("LESS", x, b.constant(np.float32(-1e20)))
        return b.op("SELECT_V2", is_masked, b.constant(np.float32(0)), x)

    steps = chained(
        ("y[i] = x[i] + m[i];", "x m y!", lambda b, x, m: b.op("ADD", x, m)),
        ("y[i] = select(x[i], 0.0, x[i] < -1e20);", "x y!", guarded),
    )
    whole = graph(lambda b, x, m: guarded(b, b.op("ADD", x, m)), x=48, m=48)
    verify_pipeline(steps, serialize(whole))
    with pytest.raises(Mismatch, match="the whole model disagrees.*masks"):
        verify_pipeline(steps, serialize(steps[0].graph))


def test_a_selection_may_not_be_fused_into_a_product():
    even = np.arange(48) % 2 == 0

    def selected(b, x):
        return b.op("SELECT_V2", b.constant(even), x, b.constant(np.float32(0)))

    steps = chained(
        ("y[i] = 0.0; if (i % 2u == 0u) { y[i] = x[i]; }", "x y!", selected),
        ("y[i] = x[i] * 3.0;", "x y!", by("MUL", 3)),
    )
    verify_pipeline(steps, serialize(graph(lambda b, x: by("MUL", 3)(b, selected(b, x)), x=48)))
    with pytest.raises(Mismatch, match="the whole model disagrees.*never reads"):
        verify_pipeline(steps, serialize(graph(by("MUL", 3 * even), x=48)))
