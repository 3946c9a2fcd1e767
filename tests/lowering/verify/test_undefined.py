"""Races and out-of-bounds values are found, and their harmless look-alikes are let through."""

import pytest

from grammar.diagnostics import UndefinedResult
from lowering.verify.check import diagnose
from tests.support.steps import step_of, wgsl

TILE = "var<workgroup> tile: array<f32, 8>; var<workgroup> counter: atomic<u32>;"
SIZES = {"x": 4 * 16, "y": 4 * 16, "ids": 4 * 16}


def findings(body, workgroups=2, sizes=SIZES):
    return diagnose(step_of(wgsl(body, "x y! ids:u32", more=TILE), (workgroups,), sizes))


def refusal(body, **launch):
    with pytest.raises(UndefinedResult) as caught:
        findings(body, **launch)
    return caught.value.diagnostic


def test_a_race_names_both_lines_the_element_and_the_missing_barrier():
    error = refusal("tile[t] = x[i];\ny[i] = tile[7u - t];")
    assert error.message == (
        "data race on `tile`: `tile[7]` is written by invocation 7 of workgroup 0 (line 1) and "
        "read by invocation 0 of workgroup 0 (line 2), with no `workgroupBarrier()` between them"
    )
    assert (error.span.line, error.labels[0][0].line) == (2, 1)
    assert "missing after line 1 and before line 2" in error.help


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("y[i / 2u] = x[i];", "different values"),
        ("y[t] = x[i];", "workgroup 1"),
        ("y[i] = y[(i + 1u) % 16u] + 1.0;", "read by"),
        ("let v = y[(i + 8u) % 16u]; storageBarrier(); y[i] = v;", "no barrier can order"),
        ("y[0] += x[i];", "`y[0]`"),
        ("tile[t] = x[i]; storageBarrier(); y[i] = tile[7u - t];", "another address space"),
        ("y[i] = x[i]; workgroupBarrier(); if (t == 0u) { y[i] += y[i + 1u]; }", "storageBarrier"),
        ("tile[0] = x[i]; workgroupBarrier(); y[i] = tile[0];", "different values"),
        ("tile[t] = x[i]; if (tile[7u - t] > 0.0) { y[i] = 1.0; }", "`tile["),
        ("atomicAdd(&counter, 1u); y[i] = f32(atomicLoad(&counter));", "workgroupBarrier"),
        ("y[group.x * 8u + atomicAdd(&counter, 1u)] = x[i];", "depends on their order"),
        (
            """for (var k = 0u; k < 2u; k++) {
                tile[t] = x[8u * k + t]; workgroupBarrier(); y[i] += tile[7u - t]; }""",
            "workgroupBarrier",
        ),
    ],
)
def test_races(body, says):
    error = refusal(body)
    assert error.message.startswith("data race")
    assert says in error.message + error.help


def test_a_race_between_neighbours_is_found_in_a_large_dispatch_of_unknown_sizes():
    body = "if (t == 0u) { y[group.x / 2u] = x[group.x]; }"
    assert "data race" in refusal(body, workgroups=50_000, sizes={}).message


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("y[i] = x[i + 1u];", "invocation 7 of workgroup 1 uses index 16 of `x`, which has 16"),
        ("y[i] = x[i - 1u];", "negative index"),
        ("var a: array<f32, 4>; y[i] = a[t];", "index 4 of `a`"),
        ("let v = vec3(x[i]); y[i] = v[t];", "index 3 of `v`"),
        ("tile[t] = x[i + 1u]; workgroupBarrier(); y[i] = tile[7u - t];", "index 16 of `x`"),
        ("y[i] = tile[t + 1u];", "index 8 of `tile`"),
        ("y[i] = subgroupShuffleDown(x[i], 1u);", "inactive"),
    ],
)
def test_values_from_out_of_bounds(body, says):
    assert says in refusal(body).message


@pytest.mark.parametrize(
    "body",
    [
        "tile[t] = x[i]; workgroupBarrier(); y[i] = tile[7u - t];",
        "y[group.x] = x[group.x];",
        "y[0] = 0.0; y[0] = x[3];",
        "tile[0] = x[group.x]; y[i] = tile[0];",
        "tile[t] = x[i]; let unused = tile[7u - t]; y[i] = tile[t];",
        "tile[0] = x[i]; workgroupBarrier(); tile[t] = 1.0; workgroupBarrier(); y[i] = tile[0];",
        "y[i] = x[i]; storageBarrier(); if (t == 0u) { y[i] += y[i + 1u]; }",
        "let v = y[i ^ 1u]; workgroupBarrier(); y[i] = v;",
        "atomicAdd(&counter, 1u); workgroupBarrier(); y[i] = f32(atomicLoad(&counter));",
        "y[i] = select(0.0, x[i - 1u], i > 0u);",
        "y[i] = x[i + 1u] * f32(i < 15u);",
        "let next = x[i + 1u]; if (i < 15u && next > 0.0) { y[i] = next; }",
        "tile[t] = x[i + 1u]; workgroupBarrier(); if (t > 0u) { y[i] = tile[t - 1u]; }",
        "y[ids[i]] = x[ids[15u - i]];",
        "for (var k = 0u; k < ids[i]; k++) { y[i] += x[k]; }",
        "if (i < ids[0]) { y[i] = x[2u * i]; }",
    ],
)
def test_harmless(body):
    assert findings(body) == ()


def test_surplus_stores_are_a_warning():
    (warning,) = findings("y[i] = 2.0 * x[i];", workgroups=3)
    assert warning.level == "warning"
    assert "index 16 of `y`" in warning.message


def test_an_unknown_size_has_no_end_but_has_a_start():
    assert findings("y[i] = x[i * 100000u];", sizes={}) == ()
    assert "negative" in refusal("y[i] = x[i32(i) - 1];", sizes={}).message


def test_a_vast_dispatch_with_atomics_is_given_up_at_once():
    step = step_of(wgsl("atomicAdd(&y[0], 1u);", "y:atomic<u32>!"), (65535, 65535))
    (warning,) = diagnose(step)
    assert "more steps than a check is given" in warning.message
