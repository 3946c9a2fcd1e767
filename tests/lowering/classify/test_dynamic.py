"""A length or position that is known only at run time gives static shapes and no WHILE."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each, uniform
from tests.support.references import softmax

CACHE = floats(12, 5)


@pytest.fixture(params=["uniform", "buffer"])
def with_n(request):
    """Compiles a body that reads `n`, from 0 to `most`, which the model takes as `given`."""

    def compiled(count, most, body, buffers="x y!", **options):
        if request.param == "uniform":
            options |= {"more": uniform("given"), "dynamic": {"given": most}}
            model = each(count, f"let n = given; {body}", buffers, **options)
        else:
            model = each(count, f"let n = given[0]; {body}", f"given:u32 {buffers}", **options)
        assert "WHILE" not in model.ops and not model.misses
        assert all((port["shape_signature"] > 0).all() for port in model.inputs.values())
        return model

    return compiled


def down_column(statement):
    return f"for (var k = 0u; k < n; k++) {{ let v = x[k * 5 + i]; {statement} }}"


@pytest.mark.parametrize(
    ("start", "update", "reference"),
    [
        ("0.0", "acc += v;", lambda rows: rows.sum(0)),
        ("0.0", "acc += v / f32(n);", lambda rows: rows.sum(0) / max(len(rows), 1)),
        ("-9.0", "acc = max(acc, v);", lambda rows: rows.max(0, initial=-9)),
    ],
    ids=["sum", "mean", "max"],
)
def test_a_loop_up_to_it_is_a_masked_reduction(with_n, start, update, reference):
    body = f"var acc = {start}; {down_column(update)} y[i] = acc;"
    model = with_n(5, 12, body, shapes={"x": CACHE.shape})
    for n in (0, 1, 7, 12):
        stale = np.where(np.arange(12)[:, None] < n, CACHE, 1e30)
        model.check(reference(CACHE[:n]), x=stale, given=n)


def test_a_softmax_over_the_rows_so_far(with_n):
    body = f"""var peak = -3e38f; {down_column("peak = max(peak, v);")}
        var sum = 0.0; {down_column("sum += exp(v - peak);")}
        var mean = 0.0; {down_column("mean += exp(v - peak) / sum * v;")}
        y[i] = mean;"""
    model = with_n(5, 12, body, shapes={"x": CACHE.shape})
    assert "SOFTMAX" in model.ops
    for n in (1, 7, 12):
        model.check((softmax(CACHE[:n], 0) * CACHE[:n]).sum(0), x=CACHE, given=n)


def test_a_store_at_it_updates_a_slice(with_n):
    model = with_n(5, 11, "y[n * 5 + i] = x[i];", shapes={"y": CACHE.shape}, inout=["y"])
    assert model.arithmetic[-1] == "DYNAMIC_UPDATE_SLICE"
    for n in (0, 4, 11):
        expected = CACHE.copy()
        expected[n] = floats(5)
        model.check(expected, x=floats(5), y=CACHE, given=n)


def test_a_load_at_it_is_a_slice_or_a_gather(with_n):
    model = with_n(10, 10, "y[i] = x[n * 5 + i];", shapes={"x": CACHE.shape})
    for n in (0, 4, 10):
        model.check(CACHE[n : n + 2], x=CACHE, given=n)


def test_elements_past_it_are_not_written(with_n):
    model, x = with_n(12, 12, "if (i < n) { y[i] = x[i] + f32(n); }"), floats(12)
    for n in (0, 5, 12):
        model.check(np.where(np.arange(12) < n, x + n, 0), x=x, given=n)
