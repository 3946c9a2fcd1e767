"""Atomics whose order cannot be seen are reductions."""

import numpy as np
import pytest

from grammar.diagnostics import Unsupported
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


def in_workgroup(declarations, start, update, result, buffers):
    body = f"""if (t == 0) {{ {start} }} workgroupBarrier(); {update} workgroupBarrier();
        if (t == 0) {{ y[group.x] = {result}; }}"""
    return Compiled(body, buffers, more=declarations, dispatch=[3])


def test_an_unsigned_minimum_starts_from_all_ones():
    declared, start = "var<workgroup> low: atomic<u32>;", "atomicStore(&low, 0xffffffffu);"
    model = in_workgroup(
        declared, start, "atomicMin(&low, x[i]);", "atomicLoad(&low)", "x:u32 y:u32!"
    )
    model.check(integers(0, 999, 3, 8).min(1), x=integers(0, 999, 3, 8))


def test_an_update_by_one_chosen_lane():
    declared = "var<workgroup> chosen: u32; var<workgroup> sum: f32;"
    start, update = "chosen = lanes[group.x]; sum = 1.0;", "if (t == chosen) { sum += x[i]; }"
    model, x = in_workgroup(declared, start, update, "sum", "x lanes:u32 y!"), floats(3, 8)
    model.check(1 + x[[0, 1, 2], [5, 0, 7]], x=x, lanes=[5, 0, 7])


def test_an_exchange_may_start_from_a_guess():
    body = """var seen = 0;
        loop {
            let wanted = bitcast<i32>(bitcast<f32>(seen) + x[i]);
            let outcome = atomicCompareExchangeWeak(&y[i / 7], seen, wanted);
            if (outcome.exchanged) { break; }
            seen = outcome.old_value;
        }"""
    x, y = floats(5, 7), floats(5)
    assert_matches(each(35, body, "x y:atomic<i32>!")(x=x, y=y)["y"], y + x.sum(1))


def test_an_exchange_that_stops_at_a_cap_is_refused():
    body = """loop {
        let seen = atomicLoad(&y[0]);
        if (seen >= 10) { break; }
        if (atomicCompareExchangeWeak(&y[0], seen, seen + 1).exchanged) { break; }
    }"""
    with pytest.raises(Unsupported, match="compare-exchange"):
        each(35, body, "y:atomic<u32>!")


def test_the_bits_of_magnitudes_are_in_their_order():
    model, x = (
        each(35, "atomicMax(&y[0], bitcast<u32>(abs(x[i])));", "x y:atomic<u32>!"),
        floats(35),
    )
    assert "REDUCE_MAX" in model.ops
    model.check(np.abs(x).max(keepdims=True).view(np.uint32), x=x, y=[7])


def test_bins_that_are_flushed_only_if_they_are_not_empty():
    body = """atomicAdd(&bins[x[i] % 8], 1); workgroupBarrier();
        let count = atomicLoad(&bins[t]); if (count != 0) { atomicAdd(&y[t], count); }"""
    more = "var<workgroup> bins: array<atomic<u32>, 8>;"
    model, x = Compiled(body, "x:u32 y:atomic<u32>!", more=more, dispatch=[5]), integers(0, 6, 40)
    assert len(model.arithmetic) <= 6
    model.check(np.bincount(x, minlength=8), x=x, y=np.zeros(8))
