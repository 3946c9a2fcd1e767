"""Forms for devices that compute in f16, and composites."""

import numpy as np
import pytest

from grammar.diagnostics import Span, Unsupported
from lowering.devices.cycles.search import GROUPS
from lowering.devices.fit import fit
from lowering.devices.half import loss, ranges
from lowering.devices.rewrites import composites
from lowering.graph.evaluate import evaluate, trace
from lowering.identities.devices import REWRITES
from tests.support.devices import targets
from tests.support.graphs import Sketch, assert_close, interpret, kinds


def in_half(graph, feeds):
    def rounded(tensor, op, value):
        return value.astype(np.float16).astype(np.float32) if value.dtype.kind == "f" else value

    with np.errstate(over="ignore"):
        return dict(trace(graph, feeds, rounded))[graph.outputs["y0"]]


def rms(s, x, axes, epsilon=1e-5):
    return s.MUL(x, s.RSQRT(s.ADD(s.MEAN(s.MUL(x, x), axes, keep_dims=True), epsilon)))


def standard(s, x, axes):
    return rms(s, s.SUB(x, s.MEAN(x, axes, keep_dims=True)), axes)


def one_pass(s):
    x = s.fed(40 * s.normal(4, 64) + 300)
    mean, squares = (s.MEAN(t, [1], keep_dims=True) for t in (x, s.MUL(x, x)))
    return s.MUL(s.SUB(x, mean), s.RSQRT(s.ADD(s.SUB(squares, s.MUL(mean, mean)), 1e-5)))


def padded_rows(s):
    keep = np.float32([[1] * 6, [1, 1, 0, 0, 0, 0], [0] * 6])
    return s.SOFTMAX(s.ADD(s.x(3, 6), s.MUL(s.SUB(1.0, s.fed(keep)), -1e9)))


def angles(s):
    position = s.CAST(s.fed(np.array([4001], np.int32)), dtype="float32")
    return s.SIN(s.MUL(position, s.positive(8)))


OVERFLOWS = {
    "a norm of large values": lambda s: rms(s, s.fed(3000 * s.normal(4, 64)), [1]),
    "a norm of zeros": lambda s: rms(s, s.fed(s.normal(2, 8) * np.float32([[0], [1]])), [1], 1e-12),
    "a length": lambda s: s.SQRT(s.SUM(s.SQUARE(s.fed(100 * s.normal(4, 64))), [1])),
    "a variance in one pass": one_pass,
    "a sum before its scale": lambda s: s.MUL(s.SUM(s.fed(200 * s.positive(3, 999)), [1]), 0.002),
    "scores before their scale": lambda s: s.MUL(
        s.BATCH_MATMUL(s.fed(40 * s.positive(3, 64)), s.fed(40 * s.positive(64, 5))), 0.125
    ),
    "a mask as a factor": padded_rows,
    "a row that is all masked": lambda s: s.SOFTMAX(
        s.SELECT_V2(np.tri(4, k=-1, dtype=bool), s.x(4, 4), -1e9)
    ),
    "a large angle": angles,
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_what_f16_spoils_is_rearranged(name):
    s = Sketch()
    graph = s.done(OVERFLOWS[name](s))
    expected = evaluate(graph, s.feeds)
    size = np.abs(expected["y0"]).max()
    assert not np.allclose(in_half(graph, s.feeds), expected["y0"], atol=0.02 * size)
    narrow = ranges.within_half(graph, {"x0": 4095} if name == "a large angle" else {})
    np.testing.assert_allclose(in_half(narrow, s.feeds), expected["y0"], atol=0.02 * size)
    assert_close(interpret(narrow, s.feeds), expected, 1e-3)


def test_a_result_that_is_still_wrong_fails_at_its_line_unless_f32_is_enforced():
    s = Sketch()
    scaled = s.MUL(s.ABS(s.x(200)), 20.0)
    s.spans = (Span("k.wgsl", 4, 9),)
    large = s.EXP(scaled)
    s.spans = ()
    graph = s.done(s.LOG(s.ADD(large, s.ABS(s.x(200)))))
    with pytest.raises(Unsupported, match="this EXP passes 65,504") as caught:
        loss.measure(fit(graph, targets("gpu")).placement, {})
    assert caught.value.diagnostic.span.line == 4 and "gpu@f32" in caught.value.diagnostic.help
    assert loss.measure(fit(graph, targets("gpu@f32")).placement, {}) == {}


def test_the_loss_is_that_of_eleven_bits():
    s = Sketch()
    measured = loss.measure(fit(s.done(s.TANH(s.x(500))), targets("gpu")).placement, {})
    assert measured["y0"].wrong == 0 and 66 < measured["y0"].decibels < 80


def affine(s, y, *shape):
    return s.ADD(s.MUL(y, s.normal(*shape)), s.normal(*shape))


NORMS = {
    "RMS": (lambda s: s.MUL(rms(s, s.x(3, 5, 8), [2]), s.normal(8)), "odml.rms_norm", []),
    "RMS with a bias": (lambda s: affine(s, rms(s, s.x(5, 8), [1]), 8), "odml.rms_norm", ["ADD"]),
    "layer": (lambda s: affine(s, standard(s, s.x(5, 8), [1]), 8), "odml.group_norm", []),
    "groups, channels last": (
        lambda s: affine(s, standard(s, s.x(2, 6, 3, 4), [1, 3]), 3, 4),
        "odml.group_norm",
        [],
    ),
    "groups, channels first": (
        lambda s: affine(s, standard(s, s.x(3, 4, 6), [1, 2]), 3, 4, 1),
        "odml.group_norm",
        ["MUL", "ADD"],
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_composite_for_a_device_that_takes_it(name):
    build, composite, rest = NORMS[name]
    s = Sketch()
    graph = s.done(build(s))
    fitted = fit(graph, targets("qualcomm")).placement.graph
    first, *others = (op for op in fitted.ops if op.kind != "RESHAPE")
    assert (first.options["name"], [op.kind for op in others]) == (composite, rest)
    assert_close(interpret(fitted, s.feeds), evaluate(graph, s.feeds))
    assert composites.COMPOSITE not in kinds(fit(graph, targets("gpu")).placement.graph)


def test_a_norm_along_a_middle_axis_is_no_composite():
    s = Sketch()
    graph = s.done(rms(s, s.x(3, 5, 8), [1]))
    assert composites.COMPOSITE not in kinds(fit(graph, targets("qualcomm")).placement.graph)


def test_every_rewrite_of_several_ops_says_why_it_keeps_values():
    forms = (each for group in GROUPS for rewrites in group.values() for each in rewrites)
    used = {getattr(each, "func", each) for each in (*ranges.REWRITES, *forms)}
    used |= {ranges.tabulate_angles, composites.join_norm, composites.absorb_gain_or_bias}
    assert {each.__name__ for each in used} == REWRITES.keys()
