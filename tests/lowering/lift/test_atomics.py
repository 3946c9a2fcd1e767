"""Atomics whose order cannot be seen are reductions."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import Compiled, each, integers
from tests.support.references import assert_matches


@pytest.mark.parametrize(
    ("function", "reference"),
    [("Add", np.add), ("Max", np.maximum), ("Min", np.minimum), ("Or", np.bitwise_or)],
)
def test_an_atomic_joins_what_the_buffer_held(function, reference):
    model = each(35, f"atomic{function}(&y[i / 7], x[i]);", "x:i32 y:atomic<i32>!")
    x, y = integers(-99, 99, 5, 7), np.array([0, 500, -500, 1, -1])
    model.check(reference(y, reference.reduce(x, 1)), x=x, y=y)


def test_an_unsigned_maximum_counts_the_top_bit():
    model = each(3, "atomicMax(&y[0], x[i]);", "x:u32 y:atomic<u32>!")
    model.check([2**31 + 1], x=np.array([5, 2**31 + 1, 2**31 - 1], np.uint32), y=[7])


DIRECT = "if (i < COUNT) { atomicAdd(&y[x[i] % 8], 1u); }"
FLUSHED = """if (i < COUNT) { atomicAdd(&bins[x[i] % 8], 1u); }
    workgroupBarrier();
    if (t < 8) { atomicAdd(&y[t], atomicLoad(&bins[t])); }"""


@pytest.mark.parametrize("count", [75, 7500])
@pytest.mark.parametrize("body", [DIRECT, FLUSHED], ids=["direct", "flushed"])
def test_a_histogram_keeps_every_count(body, count):
    more = f"const COUNT = {count}; var<workgroup> bins: array<atomic<u32>, 8>;"
    options = {"dispatch": [-(-count // 16)], "shapes": {"y": [8], "x": [count]}}
    model = Compiled(body, "x:u32 y:atomic<u32>!", 16, more, **options)
    assert "WHILE" not in model.ops
    x, y = integers(0, 1000, count), integers(0, 9, 8)
    model.check(y + np.bincount(x % 8), x=x, y=y)


def test_a_count_in_workgroup_memory_starts_at_zero_in_each_workgroup():
    body = """if (x[i] > 0.0) { atomicAdd(&count, 1u); }
        workgroupBarrier();
        if (t == 0) { y[group.x] = atomicLoad(&count); }"""
    model = Compiled(body, "x y:u32!", 8, "var<workgroup> count: atomic<u32>;", dispatch=[5])
    assert model.is_native
    model.check((floats(5, 8) > 0).sum(1), x=floats(5, 8))


@pytest.mark.parametrize("width", [7, 700])
@pytest.mark.parametrize(
    ("update", "reference"), [("seen + x[i]", np.add), ("max(seen, x[i])", np.maximum)]
)
def test_a_float_update_by_compare_exchange(update, reference, width):
    body = f"""let cell = &y[i / {width}]; var old = atomicLoad(cell);
        loop {{
            let seen = bitcast<f32>(old);
            let outcome = atomicCompareExchangeWeak(cell, old, bitcast<u32>({update}));
            if (outcome.exchanged) {{ break; }}
            old = outcome.old_value;
        }}"""
    model, x, y = each(5 * width, body, "x y:atomic<u32>!"), floats(5, width), 3 * floats(5)
    assert model.is_native
    words = model(x=x, y=y.view(model.inputs["y"]["dtype"]))["y"]
    assert_matches(words.view(np.float32), reference(y, reference.reduce(x, 1)))
