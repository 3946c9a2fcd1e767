import re

import pytest

from lowering.launch.assume.guess import Analysis, Guess, unset_overrides
from lowering.launch.drafts import Drafts
from lowering.launch.given import Launch, entry_pipeline, load_kernel
from lowering.launch.values import spell
from tests.support.kernels import CONV, LOOKUP, MATMUL, SCALE, kernel


def assumed(source, size, **launch):
    """The assumed values as text, with the role of each that is not an extent."""
    pipeline = entry_pipeline(load_kernel(source, "k.wgsl", {}, ()), Launch(**launch))
    (dispatch,) = pipeline.dispatches
    draft = Drafts(pipeline).of(dispatch)
    guess = Guess(Analysis([draft], size))
    for field in draft.parameters:
        guess.parameter(field)
    for override in unset_overrides(draft):
        guess.override(override)
    for variable in filter(guess.analysis.needs_size, dispatch.entry.resources):
        guess.size(variable)
    return " ".join(
        f"{each.name}={spell(each.values)}:{each.role}".removesuffix(":extent")
        for each in guess.assumptions.values()
    )


def with_fields(body, buffers="x y!", **others):
    """Each `p.name` in the kernel is a u32 field, in order of first use."""
    names = dict.fromkeys(re.findall(r"\bp\.(\w+)", body + others.get("more", "")))
    return kernel(body, ", ".join(f"{name}: u32" for name in names), buffers, **others)


CASES = {
    "data is not assumed": (SCALE, 8, "n=8"),
    "matmul": (MATMUL, 1, "m=1 n=1 k=1"),
    "no size wraps": (CONV, 1, "h=3 w=3 ci=1 co=1"),
    "every loop runs": (
        with_fields("for (var k = 0u; k < p.n / 4u; k++) { y[k] = x[k]; }", size="1"),
        1,
        "n=4",
    ),
    "a loop that counts down": (
        with_fields("for (var k = p.n; k > 0u; k--) { y[k - 1u] = x[k]; }", size="1"),
        5,
        "n=5",
    ),
    "every output is written": (
        with_fields(
            "if (i < p.n) { if (i < p.cut) { a[i] = x[i]; } else { b[i - p.cut] = x[i]; } }",
            "x a! b!",
        ),
        8,
        "n=9 cut=8",
    ),
    "every input is read": (
        with_fields(
            "if (i < p.na) { y[i] = a[i]; } else if (i < p.na + p.nb) { y[i] = b[i - p.na]; }",
            "a b y!",
        ),
        3,
        "na=3 nb=3",
    ),
    "two guards that fail together": (
        with_fields(
            "if (i + 2u >= p.w || id.y + 1u >= p.h) { return; } y[id.y * p.w + i] = x[i];",
            size="8, 8",
        ),
        1,
        "w=3 h=2",
    ),
    "pitches are dense, the fastest first": (
        with_fields(
            """if (i >= p.a * p.b * p.c) { return; }
            y[i] = x[p.base + i / (p.a * p.b) * p.s2 + i / p.a % p.b * p.s1 + i % p.a * p.s0];"""
        ),
        3,
        "a=3 b=3 c=3 base=0:offset s2=9:pitch s1=3:pitch s0=1:pitch",
    ),
    "a pitch that a cursor steps by": (
        with_fields(
            """if (i >= p.n) { return; } var at = i; var sum = 0.0;
            for (var k = 0u; k < p.rows; k++) { sum += x[at]; at += p.ld; } y[i] = sum;"""
        ),
        5,
        "n=5 rows=5 ld=5:pitch",
    ),
    "a window": (
        with_fields(
            """if (i >= p.out) { return; } var sum = 0.0;
            for (var k = 0u; k < p.taps; k++) {
              let at = i * p.hop + k * p.gap;
              if (at >= p.pad && at - p.pad < p.len) { sum += x[at - p.pad]; }
            } y[i] = sum;"""
        ),
        4,
        "out=4 taps=4 hop=1:step gap=1:step pad=0:offset len=4",
    ),
    "padding on the far side": (
        with_fields("if (i < p.n + p.after) { if (i < p.n) { y[i] = x[i]; } else { y[i] = 1; } }"),
        6,
        "n=6 after=0:offset",
    ),
    "modes and divisors": (
        with_fields(
            """if (i >= p.n / p.groups) { return; }
            switch p.op { case 1u: { y[i] = x[i] + b[i]; } default: { y[i] = x[i]; } }""",
            "x b y!",
        ),
        8,
        "n=8 groups=1:divisor op=0:mode",
    ),
    "a guard that wants one value": (
        with_fields("if (p.width != 200u) { return; } if (i < p.n) { y[i] = x[i]; }"),
        3,
        "width=200:mode n=3",
    ),
    "guards that want a multiple and a quotient": (
        with_fields(
            "if (p.n % 48u != 0u || p.m / 7u != 100u) { return; } if (i < p.n) { y[i] = x[i]; }"
        ),
        50,
        "n=96 m=700:mode",
    ),
    "faults that show only behind a guard": (
        with_fields("if (i < p.n / 2u) { y[i] = x[i + p.a] / f32(p.a) + 1.0 / f32(p.a); }"),
        1,
        "n=2 a=1",
    ),
    "a loop runs though a mode chooses its bound": (
        with_fields(
            """let length = select(lengths[0], p.length, p.source == 0u);
            for (var k = 0u; k < length; k++) { y[i] += x[k]; }""",
            "x lengths:u32 y!",
        ),
        5,
        "length=5 source=0:mode",
    ),
    "stores must not overlap": (
        with_fields(
            """if (i >= p.n) { return; }
            y[i * p.m + id.y] = select(0.0, 1.0, id.y < p.m);""",
            size="4, 4",
        ),
        2,
        "n=2 m=4",
    ),
    "through calls, pointers and private variables": (
        with_fields(
            "limit = p.n; var at = i; shift(&at); if (inside(i)) { y[i] = x[at] + f32(p.seed); }",
            more="""var<private> limit: u32;
            fn inside(at: u32) -> bool { if (at < limit) { return true; } return false; }
            fn shift(at: ptr<function, u32>) { *at += p.skip; }""",
        ),
        7,
        "n=7 skip=0:offset",
    ),
    "a threshold on data is data": (
        with_fields("if (i < p.n && x[i] > p.least) { y[i] = 1u; }", "x:u32 y:u32!"),
        2,
        "n=2",
    ),
    "overrides": (
        kernel(
            "if (i < N) { y[i] = select(x[i] * GAIN, 0.0, OFF); }",
            "",
            size="W",
            more="override W: u32; override N: u32; override GAIN: f32; override OFF: bool;",
        ),
        4,
        "W=4 N=4 GAIN=1.0:data OFF=false:mode",
    ),
    "a gather table": (LOOKUP, 5, "n=5 table=5:size"),
    "a scatter target has a row for each index": (
        kernel("y[rows[i] * 2u] = x[i];", "", "x rows:u32 y!", "16"),
        1,
        "y=32:size",
    ),
    "a length that the kernel asks for": (
        kernel("if (i < arrayLength(&y) / 2u) { y[2u * i + 1u] = x[i]; }", ""),
        1,
        "y=2:size",
    ),
}


@pytest.mark.parametrize(("source", "size", "expected"), CASES.values(), ids=CASES)
def test_assumed_values(source, size, expected):
    assert sorted(assumed(source, size).split()) == sorted(expected.split())


def test_given_values_are_worked_around():
    source = with_fields("if (i < p.n - p.taps + 1u) { y[i] = x[i + p.taps - 1u]; }")
    assert assumed(source, 1, params={"taps": (5,)}) == "n=5"


def test_two_differences_that_would_wrap_together():
    source = with_fields("if (i < (p.h - p.r + 1u) * (p.w - p.s + 1u)) { y[i] = x[i]; }")
    assert assumed(source, 1, params={"r": (5,), "s": (9,)}) == "h=5 w=9"


def test_a_dynamic_value_is_not_assumed():
    assert assumed(MATMUL, 2, dynamic={"k": 9}) == "m=2 n=2"


def test_names_do_not_matter():
    swapped = SCALE.replace("p.n", "p.alpha").replace("n: u32", "alpha: u32")
    assert assumed(swapped.replace("gain", "width"), 8) == "alpha=8"
