"""Data movement: what is a view stays one, and only the rest gathers."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each

X = floats(5, 7)


def over(expected, body, buffers="x y!", **options):
    """`body` runs for each row `r` and column `c` of `expected`."""
    width = expected.shape[1]
    place = f"let r = i32(i / {width}); let c = i32(i % {width});"
    return each(expected.size, place + body, buffers, shapes={"x": X.shape}, **options)


@pytest.mark.parametrize(
    ("op", "body", "expected"),
    [
        ("TRANSPOSE", "y[i] = x[c * 7 + r];", X.T),
        ("SLICE", "y[i] = x[(r + 1) * 7 + c + 2];", X[1:4, 2:6]),
        ("STRIDED_SLICE", "y[i] = x[r * 14 + c * 3];", X[::2, ::3]),
        ("REVERSE_V2", "y[i] = x[r * 7 + 6 - c];", X[:, ::-1]),
        (
            "PAD",
            "y[i] = 0.0; if (r >= 1 && r < 6 && c >= 2 && c < 9) { y[i] = x[r * 7 + c - 9]; }",
            np.pad(X, [(1, 2), (2, 1)]),
        ),
        (
            "PADV2",
            "y[i] = -1.5; if (c < 7) { y[i] = x[r * 7 + c]; }",
            np.pad(X, [(0, 0), (0, 3)], constant_values=-1.5),
        ),
    ],
)
def test_a_view_is_one_op(op, body, expected):
    model = over(expected, body)
    assert [kind for kind in model.ops if kind != "RESHAPE"] == [op]
    model.check(expected, x=X)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ("r * 7 + clamp(c - 2, 0, 6)", np.pad(X, [(0, 0), (2, 2)], "edge")),
        ("r * 7 + 6 - abs(6 - abs(c - 2))", np.pad(X, [(0, 0), (2, 2)], "reflect")),
        ("r * 7 + (c + 3) % 7", np.roll(X, -3, 1)),
        ("r / 2 * 7 + c / 3", X.repeat(2, 0).repeat(3, 1)),
        ("r % 5 * 7 + c % 7", np.tile(X, (2, 2))),
        ("r * 8", X.diagonal()[:, None]),
    ],
)
def test_borders_repeats_and_rotations(index, expected):
    model = over(expected, f"y[i] = x[{index}];")
    model.check(expected, x=X)


def test_a_transpose_by_the_store_is_the_same_as_by_the_load():
    x = floats(3, 4, 5)
    for body in (
        "y[i % 5 * 12 + i / 5] = x[i];",
        "y[i] = x[i / 4 % 3 * 20 + i % 4 * 5 + i / 12];",
    ):
        model = each(60, body)
        assert model.ops == ["TRANSPOSE"]
        model.check(x.transpose(2, 0, 1), x=x)


def test_concatenation():
    z = floats(5, 3)
    expected = np.concatenate([X, z], 1)
    body = "if (c < 7) { y[i] = x[r * 7 + c]; } else { y[i] = z[r * 3 + c - 7]; }"
    model = over(expected, body, "x z y!")
    assert model.ops == ["CONCATENATION"]
    model.check(expected, x=X, z=z)


def test_interleaving_is_not_one_buffer_after_the_other():
    x, z = floats(9), floats(9, seed=1)
    model = each(9, "y[2 * i] = x[i]; y[2 * i + 1] = z[i];", "x z y!")
    assert model.is_native
    model.check(np.stack([x, z], 1), x=x, z=z)


def test_split():
    body = "if (c < 3) { y[r * 3 + c] = x[i]; } else { z[r * 4 + c - 3] = x[i]; }"
    model = over(X, body, "x y! z!")
    assert model.is_native
    outputs = model(x=X)
    np.testing.assert_array_equal(outputs["y"], X[:, :3].ravel())
    np.testing.assert_array_equal(outputs["z"], X[:, 3:].ravel())


def test_unwritten_cells_are_zero_unless_they_are_kept():
    x, y, body = floats(6), floats(12), "y[2 * i + 1] = x[i];"
    each(6, body, shapes={"y": [12]}).check(np.stack([0 * x, x], 1), x=x)
    each(6, body, shapes={"y": [12]}, inout=["y"]).check(np.stack([y[::2], x], 1), x=x, y=y)


def test_indices_from_data_are_a_gather_with_a_promise_and_no_miss():
    model = over(X[:4], "y[i] = x[rows[r] * 7 + c];", "x rows:i32 y!")
    assert (model.arithmetic, model.misses) == (["GATHER"], [])
    assert len(model.report["promises"]) == 1
    model.check(X[[4, 0, 4, 2]], x=X, rows=[4, 0, 4, 2])


def test_a_guard_keeps_a_wild_index_from_the_gather():
    body = "let at = rows[i]; y[i] = 9.0; if (at >= 0 && at < 35) { y[i] = x[at]; }"
    model = each(5, body, "x rows:i32 y!", shapes={"x": [35]})
    model.check([9, X[0, 0], X[4, 6], 9, 9], x=X, rows=[-1, 0, 34, 35, -(2**31)])


def test_a_guarded_sum_over_gathered_rows_skips_index_minus_one():
    body = """var sum = 0.0;
        for (var k = 0; k < 3; k++) {
            let row = rows[r * 3 + k];
            if (row >= 0) { sum += x[row * 7 + c]; }
        }
        y[i] = sum;"""
    rows = np.array([[0, -1, 4], [-1, -1, -1], [2, 2, 1]])
    expected = (X[rows] * (rows >= 0)[..., None]).sum(1)
    over(expected, body, "x rows:i32 y!").check(expected, x=X, rows=rows)


def test_rows_scattered_by_data_leave_the_others():
    body = "y[rows[i / 7] * 7 + i % 7] = x[i];"
    model = each(35, body, "x rows:u32 y!", shapes={"y": [8, 7]}, inout=["y"])
    assert "SCATTER_ND" in model.ops and not model.misses
    y, rows = floats(8, 7), [7, 0, 3, 5, 1]
    expected = y.copy()
    expected[rows] = X
    model.check(expected, x=X, rows=rows, y=y)
