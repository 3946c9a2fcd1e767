"""A kernel with no defined result gets no model, and its nearest correct twin gets one."""

import numpy as np
import pytest

from grammar.diagnostics import CompileError, UndefinedResult
from tests.support.command import floats
from tests.support.compiled import Compiled, each
from tests.support.steps import wgsl

SHARED = "var<workgroup> s: array<f32, 8>;"
RACES = {
    "two stores": "y[i / 2] = x[i];",
    "a plain sum": "y[0] += x[i];",
    "a shift in place": "y[i] = y[i + 1] + x[i];",
    "no barrier": "s[t] = x[i]; y[i] = s[7 - t];",
    "no barrier before the next turn": """for (var k = 0u; k < 3; k++) {
        s[t] = x[i * 3 + k]; workgroupBarrier(); y[i] += s[7 - t]; }""",
    "a tree without barriers": """s[t] = x[i]; workgroupBarrier();
        for (var gap = 4u; gap > 0; gap /= 2) { if (t < gap) { s[t] += s[t + gap]; } }
        if (t == 0) { y[group.x] = s[0]; }""",
    "a barrier between workgroups": "y[i] = x[i]; storageBarrier(); y[16 + i] = y[15 - i];",
    "every workgroup stores": "y[t] = x[i];",
}


@pytest.mark.parametrize("verify", ["load", "run"])
@pytest.mark.parametrize("name", RACES)
def test_a_race_is_refused_whether_or_not_the_model_is_run(name, verify):
    with pytest.raises(UndefinedResult, match="race") as refusal:
        Compiled(RACES[name], more=SHARED, dispatch=[2], verify=verify)
    assert refusal.value.diagnostic.span.line <= RACES[name].count("\n") + 1


def test_a_race_between_two_of_many_workgroups():
    with pytest.raises(UndefinedResult, match="race"):
        Compiled("y[min(i, 79998u)] = x[i];", dispatch=[10_000])


X = floats(2, 8)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s[t] = x[i]; workgroupBarrier(); y[i] = s[7 - t];", X[:, ::-1]),
        ("s[t] = x[i]; y[i] = s[t];", X),
        ("y[i / 2] = x[i / 2 * 2] + x[i / 2 * 2 + 1];", X.reshape(8, 2).sum(1)),
        (
            "if (t < 4) { s[t] = 1.0; } workgroupBarrier(); y[i] = x[i] * s[t];",
            X * np.repeat([1, 0], 4),
        ),
    ],
    ids=["a barrier", "its own cell", "equal stores", "zeros"],
)
def test_sharing_with_a_defined_result_compiles(body, expected):
    Compiled(body, more=SHARED, dispatch=[2]).check(expected, x=X)


@pytest.mark.parametrize(
    ("body", "verify"),
    [
        ("y[i] = x[i + 1];", "load"),
        ("y[i] = x[i - 1];", "load"),
        ("y[i] = x[i] + x[16];", "load"),
        ("s[t] = x[i]; workgroupBarrier(); y[i] = s[t + 1];", "run"),
        ("var row = array(1.0, 2.0, 3.0); y[i] = x[i] * row[t];", "run"),
    ],
)
def test_a_read_out_of_bounds_that_reaches_an_output_is_refused(body, verify):
    with pytest.raises(UndefinedResult, match="out of bounds"):
        Compiled(body, more=SHARED, dispatch=[2], shapes={"x": [16]}, verify=verify)


def test_a_read_out_of_bounds_that_is_thrown_away_is_not():
    model = each(16, "let v = x[i + 1]; y[i] = select(0.0, v, i < 15);", shapes={"x": [16]})
    model.check(np.append(X.ravel()[1:], 0), x=X)


@pytest.mark.parametrize(
    "body",
    [
        "y[atomicAdd(&counter[0], 1u)] = x[i];",
        "y[i] = atomicAdd(&counter[0], x[i]);",
        "y[i] = atomicExchange(&counter[0], x[i]);",
        "atomicAdd(&counter[0], x[i]); atomicMax(&counter[0], x[i]); y[i] = 0;",
    ],
)
def test_atomics_whose_order_shows_are_refused(body):
    with pytest.raises(CompileError, match="order|race"):
        each(16, body, "x:u32 counter:atomic<u32>! y:u32!", shapes={"y": [16]}, verify="load")


def test_the_command_names_the_line_and_writes_nothing(work):
    source = wgsl("s[t] = x[i];\ny[i] = s[7 - t];", more=SHARED)
    output = work.compile(source, "--dispatch 2 --verify load", status=1).output
    assert "race on `s`" in output and "y[i] = s[7 - t];" in output
    assert work.files() == ["k.wgsl"]


@pytest.mark.parametrize("header", ["var k = 0u; k < 8u; k += 0u", "var k = 7u; k >= 0u; k--"])
def test_a_loop_that_never_ends_is_refused(header):
    with pytest.raises(CompileError, match="never ends"):
        each(8, f"for ({header}) {{ y[i] += x[i]; }}", "x y!", verify="load")


def test_the_dispatch_covers_a_guard_past_65535_workgroups(work):
    source = wgsl("if (i < 5000000u) { y[i] = 2.0 * x[i]; }")
    output = work.compile(source, "--verify load -v").output
    assert "output `y` is f32[5000000]" in output and "assumed" not in output


def test_nested_short_recurrences_become_loops_instead_of_unrolling_without_end():
    loops = "".join(f"for (var k{n} = 0; k{n} < 8; k{n}++) {{" for n in range(5))
    compiled = each(3, f"var v = x[i]; {loops} v = -v; v = abs(v) + 1.0; {'}' * 5} y[i] = v;")
    assert "WHILE" in compiled.ops
    compiled.check(np.array([1, 2, 3]) + 8.0**5, x=np.array([1, -2, 3], np.float32))
