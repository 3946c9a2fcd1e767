"""A softmax whose shares are picked or reordered is still one op."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each
from tests.support.references import softmax

X, ROWS = 3 * floats(6, 11), np.arange(6)
LABELS = np.uint32([3, 0, 10, 4_000_000_007, 11, 2**31])
SHARES, CAUSAL = softmax(X), softmax(np.where(np.tri(6, 11), X, -np.inf))
MAXIMA, SUMS = X.max(1), np.exp(X - X.max(1, keepdims=True)).sum(1)


def rows(last, count="11u", shape=X.shape):
    return each(
        6,
        f"""let b = i * 11u; var m = x[b]; var s = 0.0;
        for (var k = 0u; k < {count}; k++) {{ m = max(m, x[b + k]); }}
        for (var k = 0u; k < {count}; k++) {{ s += exp(x[b + k] - m); }} {last}""",
        "x label:u32 y!",
        shapes={"x": shape},
    )


def every(store, count="11u"):
    return f"for (var k = 0u; k < {count}; k++) {{ {store} }}"


PICKED = {
    "reversed": (every("y[b + 10u - k] = exp(x[b + k] - m) / s;"), SHARES[:, ::-1]),
    "reversed logarithms": (
        every("y[b + 10u - k] = x[b + k] - m - log(s);"),
        np.log(SHARES[:, ::-1]),
    ),
    "every other": (every("y[i * 6u + k] = exp(x[b + 2u * k] - m) / s;", "6u"), SHARES[:, ::2]),
    "at a clamped label": (
        "y[i] = exp(x[b + min(label[i], 10u)] - m) / s;",
        SHARES[ROWS, LABELS.clip(0, 10)],
    ),
    "at a label's remainder": (
        "y[i] = x[b + label[i] % 11u] - m - log(s);",
        np.log(SHARES[ROWS, LABELS % 11]),
    ),
}
NEAR_MISSES = {
    "from another row": (
        every("y[b + k] = exp(x[55u - b + k] - m) / s;"),
        np.exp(X[::-1] - MAXIMA[:, None]) / SUMS[:, None],
    ),
    "a label that can leave its row": (
        "y[i] = exp(x[min(b + min(label[i], 11u), 65u)] - m) / s;",
        np.exp(X.ravel()[(11 * ROWS + LABELS.clip(0, 11)).clip(0, 65)] - MAXIMA) / SUMS,
    ),
    "another scale": (
        every("y[b + 10u - k] = exp(0.5 * x[b + k] - m) / s;"),
        np.exp(X[:, ::-1] / 2 - MAXIMA[:, None]) / SUMS[:, None],
    ),
}


@pytest.mark.parametrize("name", [*PICKED, *NEAR_MISSES])
def test_only_a_score_that_stays_in_its_row_has_a_share(name):
    last, expected = (PICKED | NEAR_MISSES)[name]
    model = rows(last)
    assert ("EXP" not in model.ops) == (name in PICKED)
    labels = {"label": LABELS.view(np.int32)} if "label" in last else {}
    model.check(expected, x=X, **labels)


@pytest.mark.parametrize("start", [0, 6])
def test_the_scores_and_the_picks_may_be_two_parts_of_a_buffer(start):
    model, x = rows(f"y[i] = exp(x[b + i + {start}u] - m) / s;", shape=(84,)), 3 * floats(84)
    powers = np.exp(x.astype("f8"))
    assert ("SOFTMAX" in model.ops) == (start == 0)  # from 6 on, the last pick is past the scores
    model.check(powers[start::12][:6] / powers[:66].reshape(6, 11).sum(1), x=x)


def test_a_mask_may_leave_out_whole_columns():
    model = rows(every("y[b + k] = select(0.0, exp(x[b + k] - m) / s, k <= i);"), "i + 1u")
    assert model.arithmetic == ["SLICE", "SELECT_V2", "SOFTMAX", "PAD", "SELECT_V2"]
    model.check(CAUSAL, x=X)


def test_a_score_that_the_sum_leaves_out_keeps_its_quotient():
    model = rows(every("y[b + k] = exp(x[b + k] - m) / s;"), "i + 1u")
    peaks = np.where(np.tri(6, 11), X, -np.inf).max(1, keepdims=True)
    powers = np.exp(X - peaks)
    model.check(powers / (powers * np.tri(6, 11)).sum(1, keepdims=True), x=X)


@pytest.mark.parametrize("divisor", [3, 11, 1000, 2**31 - 1, 2**31 + 5])
def test_an_unsigned_division_by_a_constant(divisor):
    edges = [0, 1, divisor - 1, divisor, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 2, 2**32 - 1]
    words = np.uint32(edges)
    for sign, expected in ("/", words // divisor), ("%", words % divisor):
        model = each(9, f"y[i] = x[i] {sign} {divisor}u;", "x:u32 y:u32!")
        np.testing.assert_array_equal(
            model(x=words.view(np.int32))["y"].view("u4").ravel(), expected
        )
