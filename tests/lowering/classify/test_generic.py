"""The generic lowering is right, is as small as it can be, and is always reported."""

import numpy as np
import pytest

from grammar.diagnostics import Unsupported
from tests.support.command import floats
from tests.support.compiled import each, integers

RECURRENCE = """var h = 0.0;
    for (var k = 0u; k < 300; k++) { h = tanh(h + x[i * 300 + k]); }
    y[i] = h;"""
SHUFFLE = np.arange(101) ** 3 % 101


def recurrence(x):
    h = np.zeros(len(x))
    for column in x.T:
        h = np.tanh(h + column)
    return h


def test_a_recurrence_is_a_while_with_a_warning_at_its_loop():
    model, x = each(5, RECURRENCE), floats(5, 300)
    assert [fallback for _, fallback in model.misses] == ["WHILE"]
    (warning,) = [d for d in model.result.diagnostics if "generic lowering" in d.message]
    assert (warning.level, warning.span.line) == ("warning", 2)
    model.check(recurrence(x), x=x)


def test_the_same_idiom_has_the_same_key_and_another_has_another():
    renamed = RECURRENCE.replace("h = ", "state = ").replace("(h", "(state").replace("h;", "state;")
    keys = each(5, RECURRENCE).misses
    assert each(9, renamed.replace("40", "70")).misses == keys
    searching = "var v = x[i]; while (v > 1.0) { v = sqrt(v) - 0.5; } y[i] = v;"
    assert each(5, searching).misses != keys


def test_what_surrounds_the_loop_stays_native():
    body = """var h = 0.0;
        for (var k = 0u; k < 7; k++) { h += w[i * 7 + k] * x[k]; }
        while (abs(h) > 0.25) { h *= 0.5; }
        y[i] = exp(h);"""
    model, x, w = each(5, body, "x w y!"), floats(7), floats(5, 7)
    assert [op for op in model.ops if op in ("BATCH_MATMUL", "WHILE", "EXP")] == [
        "BATCH_MATMUL",
        "WHILE",
        "EXP",
    ]
    h = w @ x
    model.check(np.exp(h / 2 ** np.ceil(np.log2(abs(h) / 0.25)).clip(0)), x=x, w=w)


def test_invocations_leave_a_loop_at_different_turns():
    body = """var n = x[i]; var turns = 0u;
        loop {
            if (n == 1) { break; }
            turns++;
            if (n % 2 == 0) { n /= 2; continue; }
            n = 3 * n + 1;
        }
        y[i] = turns;"""
    model = each(5, body, "x:u32 y:u32!")
    assert model.misses == [("loop/data-dependent-length", "WHILE")]
    model.check([0, 1, 7, 16, 111], x=[1, 2, 3, 7, 27])


def test_a_load_that_is_no_view_is_a_gather():
    model, x = each(101, "y[i] = x[i * i * i % 101];"), floats(101)
    assert model.misses == [("load/static-index", "GATHER")]
    assert model.arithmetic == ["GATHER"]
    model.check(x[SHUFFLE], x=x)


def test_a_store_to_distinct_places_is_inverted_into_a_gather():
    model, x = each(101, "y[i * i * i % 101] = x[i];"), floats(101)
    assert model.misses == [("load/static-index", "GATHER")]
    model.check(x[np.argsort(SHUFFLE)], x=x)


def test_a_store_too_sparse_to_invert_is_a_scatter():
    model, x = each(101, "y[i * i * 850] = x[i];"), floats(101)
    assert model.misses == [("store/static-index", "SCATTER_ND")]
    y, places = model(x=x)["y"], np.arange(101) ** 2 * 850
    np.testing.assert_array_equal(np.flatnonzero(y), places)
    np.testing.assert_array_equal(y[places], x)


def test_a_sum_at_computed_places():
    x, y = integers(-9, 9, 104), integers(-9, 9, 11)
    model = each(
        104, "atomicAdd(&y[i * i % 11], x[i]);", "x:i32 y:atomic<i32>!", shapes={"y": [11]}
    )
    model.check(y + np.bincount(np.arange(104) ** 2 % 11, x, 11), x=x, y=y)


@pytest.mark.parametrize("body", [RECURRENCE, "y[i] = x[i * i * i % 101];"])
def test_require_native_refuses_it(body):
    with pytest.raises(Unsupported, match="WHILE|GATHER"):
        each(101, body, require_native=True)
