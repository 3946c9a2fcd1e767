"""The executor against values worked out from the WGSL specification."""

import numpy as np
import pytest

from lowering.verify.executor.run import Data, Kernel
from tests.support.steps import execute, step_of, wgsl, zeros

MIN, MAX, TOP = -(2**31), 2**31 - 1, 2**32 - 1
DTYPES = {"u32": np.uint32, "i32": np.int32, "f32": np.float32}


@pytest.mark.parametrize(
    ("scalar", "expression", "cases"),
    [
        ("u32", "a - b", [(1, 2, TOP)]),
        ("u32", "a * b", [(65536, 65537, 65536)]),
        ("u32", "a / b", [(7, 0, 7), (TOP, 2, MAX)]),
        ("u32", "a % b", [(7, 0, 0), (TOP, 10, 5)]),
        ("u32", "a << b", [(1, 33, 2)]),
        ("u32", "extractBits(a, b, 8u)", [(0xABCD, 4, 0xBC), (TOP, 28, 15), (TOP, 40, 0)]),
        ("u32", "insertBits(a, 5u, b, 32u)", [(TOP, 0, 5), (1, 30, 0x40000001), (9, 32, 9)]),
        ("u32", "firstLeadingBit(a) + b", [(0, 0, TOP), (TOP, 0, 31)]),
        ("i32", "a / b", [(-7, 2, -3), (7, -2, -3), (-7, 0, -7), (MIN, -1, MIN), (MIN, MIN, 1)]),
        ("i32", "a % b", [(-7, 2, -1), (7, -2, 1), (5, 0, 0), (MIN, -1, 0)]),
        ("i32", "a >> u32(b)", [(-8, 1, -4), (-8, 34, -2)]),
        ("i32", "abs(a) + b", [(MIN, 0, MIN), (MAX, 1, MIN)]),
        ("i32", "extractBits(a, 4u, u32(b))", [(0xF0, 4, -1), (0x70, 4, 7), (-1, 0, 0)]),
        ("f32", "f32(u32(a)) + b", [(-3, 0, 0), (2.9, 0, 2), (1e20, 0, 4294967040)]),
        ("f32", "f32(i32(a)) + b", [(-2.9, 0, -2), (1e20, 0, 2147483520), (-1e20, 0, MIN)]),
        ("f32", "a % b", [(-5.5, 2, -1.5)]),
        ("f32", "round(a) + b", [(0.5, 0, 0), (1.5, 0, 2), (-2.5, 0, -2)]),
        ("f32", "f32(f16(a) + f16(b))", [(2048, 1, 2048), (0.1, 0, float(np.float16(0.1)))]),
    ],
)
@pytest.mark.parametrize("uniform", [False, True])
def test_edges_of_arithmetic(scalar, expression, cases, uniform):
    a, b, expected = (np.array(column, DTYPES[scalar]) for column in zip(*cases, strict=True))
    body = f"let a = p[k]; let b = q[k]; y[k] = {expression};"
    if uniform:
        body, size = f"for (var k = 0; k < {len(a)}; k++) {{ {body} }}", 1
    else:
        body, size = f"let k = i; {body}", len(a)
    text = wgsl(body, f"p:{scalar} q:{scalar} y:{scalar}!", size)
    assert execute(text, p=a, q=b, y=a * 0)["y"].tolist() == expected.tolist()


def test_lanes_that_diverge_meet_again():
    body = """
        var total = 0u;
        for (var k = 0u; k < i; k++) {
            if (k % 3u == 1u) { continue; }
            switch (k + i) % 4u {
                case 0u: { if (k > 8u) { break; } total += 100u; }
                default: { total += first_factor(k + 2u); }
                case 2u, 3u: { if (total > 50u) { continue; } total += 1u; }
            }
            if (total > 260u) { break; }
            total += 10u;
        }
        if (i == 5u) { return; }
        loop { total += 7u; continuing { break if total % 5u == 0u; } }
        y[i] = total;"""
    more = """fn first_factor(n: u32) -> u32 {
        for (var d = 2u; d < n; d++) { if (n % d == 0u) { return d; } }
        return n; }"""

    def reference(i):
        total = 0
        for k in (k for k in range(i) if k % 3 != 1):
            if (k + i) % 4 == 0:
                total += 100 * (k <= 8)
            elif (k + i) % 4 == 1:
                total += next(d for d in range(2, k + 3) if (k + 2) % d == 0)
            elif total > 50:
                continue
            else:
                total += 1
            if total > 260:
                break
            total += 10
        return 0 if i == 5 else next(n for n in range(total + 7, 999, 7) if n % 5 == 0)

    result = execute(wgsl(body, "y:u32!", more=more), (3,), y=zeros(24, np.uint32))
    assert result["y"].tolist() == [reference(i) for i in range(24)]


def test_a_pointer_keeps_the_index_that_it_was_made_with():
    body = """
        var cells = array(vec2(1u, 2u), vec2(3u, 4u), vec2(5u, 6u));
        var k = i % 3u;
        let chosen = &cells[k];
        k = 0u;
        bump(chosen, i);
        bump(&cells[2], 100u);
        let copy = cells;
        cells[0] = vec2(0u);
        y[i] = copy[i % 3u].y * calls;"""
    more = """var<private> calls = 10u;
        fn bump(p: ptr<function, vec2u>, by: u32) { (*p).y += by; calls++; }"""
    result = execute(wgsl(body, "y:u32!", more=more), y=zeros(8, np.uint32))
    assert result["y"].tolist() == [
        12 * (2 + 2 * (i % 3) + i + 100 * (i % 3 == 2)) for i in range(8)
    ]


def test_the_right_side_of_and_runs_only_where_it_must():
    more = "fn mark(i: u32) -> bool { y[i] += 1u; return i > 4u; }"
    text = wgsl("if (i % 2u == 1u && mark(i)) { y[i] += 10u; }", "y:u32!", more=more)
    assert execute(text, y=zeros(8, np.uint32))["y"].tolist() == [0, 1, 0, 1, 0, 11, 0, 11]


def test_variables_start_as_zero_in_every_workgroup_and_every_turn():
    body = """
        for (var k = 0u; k < 3u; k++) { var fresh: u32; fresh += k; tile[t] += fresh; }
        workgroupBarrier();
        y[i] = tile[(t + 1u) % 8u] + workgroupUniformLoad(&tile[0]);"""
    text = wgsl(body, "y:u32!", more="var<workgroup> tile: array<u32, 8>;")
    assert set(execute(text, (5000,), y=zeros(40000, np.uint32))["y"].tolist()) == {6}


def test_structs_keep_their_padding():
    more = "struct Item { half: f16, place: vec3f, @size(8) count: u32 }"
    body = "var item = items[i]; item.place.z += f32(item.half); item.count++; items[i] = item;"
    layout = {"names": ["half", "place", "count"], "formats": ["f2", "3f4", "u4"]}
    item = np.dtype(layout | {"offsets": [0, 16, 28], "itemsize": 48})
    before = np.full(96, 0x3C, np.uint8)
    expected = before.copy()
    expected.view(item)["place"][:, 2] += before.view(item)["half"]
    expected.view(item)["count"] += 1
    assert np.array_equal(
        execute(wgsl(body, "items:Item!", 2, more), items=before)["items"], expected
    )


def test_atomics_take_turns():
    body = """
        atomicAdd(&bins[u32(x[i])], 1u);
        var old = atomicLoad(&total[0]);
        loop {
            let sum = bitcast<u32>(bitcast<f32>(old) + x[i]);
            let swap = atomicCompareExchangeWeak(&total[0], old, sum);
            if (swap.exchanged) { break; }
            old = swap.old_value;
        }"""
    x = np.random.default_rng(0).integers(0, 5, 160)
    text = wgsl(body, "x bins:atomic<u32>! total:atomic<u32>!")
    result = execute(text, (20,), x=x.astype("f4"), bins=zeros(5, np.uint32), total=zeros(1))
    assert result["bins"].tolist() == np.bincount(x).tolist()
    assert result["total"][0] == x.sum()


def test_a_short_last_subgroup():
    body = "if (t != 1u) { y[i] = vec2(subgroupAdd(t), subgroupExclusiveAdd(t)); }"
    y = execute(wgsl(body, "y:vec2u!", 6), (2,), 4, y=zeros((12, 2), np.uint32))["y"]
    assert y.tolist() == [[5, 0], [0, 0], [5, 0], [5, 2], [9, 0], [9, 4]] * 2


@pytest.mark.parametrize(
    "body", ["\nloop { y[i] += 1.0; if (y[i] < 0.0) { break; } }", "y[i] = f15(x[i]);"]
)
def test_the_budget_ends_any_run(body):
    calls = "".join(f"fn f{n + 1}(v: f32) -> f32 {{ return f{n}(f{n}(v)); }}" for n in range(15))
    text = wgsl(body, more="fn f0(v: f32) -> f32 { return v; }" + calls)
    assert Kernel(step_of(text)).run(Data(), budget=1e4).stalled.line in (2, 3)
