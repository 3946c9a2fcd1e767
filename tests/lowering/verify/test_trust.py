"""What a comparison of values would take on trust: the dispatch, and the barriers."""

import numpy as np
import pytest

from grammar.diagnostics import BadInput, UndefinedResult
from tests.support.planted import F, model, passes
from tests.support.steps import step_of, wgsl

SHARED = "var<workgroup> tile: array<f32, 8>;"


def negated(count):
    return model(lambda op, x: op("NEG", x), x=(count,))


def test_an_inferred_dispatch_must_reach_the_guard():
    text = wgsl("if (i < 37u) { y[i] = -x[i]; }")
    passes(step_of(text, (5,)), negated(37), is_inferred=True)
    passes(step_of(text, (4,)), negated(32))
    with pytest.raises(BadInput, match="dispatch 4,1,1 is too small.*element 32 of `y`"):
        passes(step_of(text, (4,)), negated(32), is_inferred=True)


def test_an_inferred_dispatch_must_fill_a_given_shape():
    text, sizes = wgsl("let at = global.y * 8u + i; if (i < 8u) { y[at] = -x[at]; }"), {"y": 96}
    passes(step_of(text, (1, 3), sizes), negated(24), is_inferred=True)
    first = model(lambda op, x: op("SELECT_V2", np.arange(24) < 8, op("NEG", x), F(0)), x=(24,))
    with pytest.raises(BadInput, match="too small.*element 8 "):
        passes(step_of(text, (1, 1), sizes), first, is_inferred=True)


def test_an_inferred_dispatch_must_make_every_atomic_update():
    text = wgsl("if (i < 20u) { atomicAdd(&y[0], x[i] | 1); }", "x:i32 y:atomic<i32>!")

    def total(op, x, y):
        odd = op("ADD", op("SUB", x, op("FLOOR_MOD", x, np.int32(2))), np.int32(1))
        return op("ADD", op("SUM", odd, [1]), y)

    whole, short = (model(total, x=((1, n), "int32"), y=((1,), "int32")) for n in (20, 16))
    passes(step_of(text, (3,)), whole, is_inferred=True)
    with pytest.raises(BadInput, match="too small"):
        passes(step_of(text, (2,)), short, is_inferred=True)


@pytest.mark.parametrize(
    "middle",
    [
        "if (t < 4u) { workgroupBarrier(); }",
        "for (var k = 0u; k <= t; k++) { workgroupBarrier(); }",
        "if (x[i] > 0.0) { storageBarrier(); }",
    ],
)
def test_a_barrier_that_some_invocations_skip(middle):
    step = step_of(wgsl(f"tile[t] = x[i];\n{middle}\ny[i] = -tile[t];", more=SHARED), (2,))
    with pytest.raises(UndefinedResult, match="not reached uniformly") as caught:
        passes(step, negated(16))
    assert caught.value.diagnostic.span.line == 2


@pytest.mark.parametrize(
    "middle",
    ["if (group.x == 1u) { workgroupBarrier(); }", "if (i >= 13u) { return; } workgroupBarrier();"],
)
def test_a_barrier_that_a_whole_workgroup_skips_or_some_have_left(middle):
    body = f"tile[t] = x[min(i, 12u)]; {middle} if (i < 13u) {{ y[i] = -tile[t]; }}"
    passes(step_of(wgsl(body, more=SHARED), (2,)), negated(13))
