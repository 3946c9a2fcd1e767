"""What `lift` says of a step, and the dispatch that a kernel's own checks ask for."""

import pytest

from lowering.formula.budget import Budget, TooMuchWork
from lowering.lift import MissingSize, lift, smallest_dispatch
from tests.support.steps import step_of, wgsl


def lifted(body, workgroups, buffers="x y!", **options):
    return lift(step_of(wgsl(body, buffers), workgroups, **options))


def test_the_printed_formula_has_no_trace_of_the_schedule():
    body = """if (i >= 15) { return; } var sum = 0.0;
        for (var k = 0u; k < 7; k++) { sum += a[i / 5 * 7 + k] * b[k * 5 + i % 5]; }
        y[i] = sum;"""
    formulas = lifted(body, (2,), "a b y!")
    assert str(formulas).strip() == "y[i<3, j<5] = sum{k<7} a[7i + k] * b[5k + j]"


@pytest.mark.parametrize(
    "loop",
    [
        "for (var k = 11; k >= 0; k--) { sum += x[i * 12 + u32(k)]; }",
        "var k = 0u; while (k != 12) { sum = x[i * 12 + k] + sum; k++; }",
        "var k = i * 12; loop { sum += x[k]; continuing { k++; break if k == i * 12 + 12; } }",
        "for (var k = 0u; k < 99; k++) { if (k >= 12) { break; } sum += x[i * 12 + k]; }",
        "for (var k = 0u; k < 12; k += 2) { sum += x[i * 12 + k] + x[i * 12 + k + 1]; }",
        """for (var p = 0u; p < 3; p++) {
            for (var q = 0u; q < 4; q++) { sum += x[i * 12 + q * 3 + p]; }
        }""",
        "".join(f"sum += x[i * 12 + {k}];" for k in range(12)),
    ],
    ids=["reversed", "while", "continuing", "break", "pairs", "nested", "written out"],
)
def test_every_spelling_of_a_loop_is_one_formula(loop):
    formulas = lifted(f"var sum = 0.0; {loop} y[i] = sum;", (3,))
    assert str(formulas).strip() == "y[i<24] = sum{k<12} x[12i + k]"


def test_only_contents_that_reach_an_output_are_read():
    body = "let unused = a[i]; y[i] = x[i + 3]; y[i] *= 2.0; z[i + 2] += y[i];"
    formulas = lifted(body, (2,), "a x y! z!")
    assert (formulas.reads, formulas.writes) == (("x", "z"), ("y", "z"))
    assert formulas.read_ranges["x"] == (3 * 4, 19 * 4)
    assert formulas.write_ranges == {"y": (0, 16 * 4), "z": (2 * 4, 18 * 4)}


def test_a_size_that_the_kernel_asks_for_must_be_given():
    body = "if (i < arrayLength(&x)) { y[i] = x[i]; }"
    with pytest.raises(MissingSize) as missing:
        lifted(body, (2,))
    assert missing.value.buffer == "x"
    assert lifted(body, (2,), sizes={"x": 44}).write_ranges == {"y": (0, 44)}


@pytest.mark.parametrize(
    ("size", "body", "expected"),
    [
        (8, "if (i < 16) { y[i] = 1.0; }", (2, 1, 1)),
        (8, "if (i > 16) { return; } y[i] = 1.0;", (3, 1, 1)),
        (8, "if (i * 4 < 100) { y[i] = 1.0; }", (4, 1, 1)),
        (8, "if (i / 7 < 5) { y[i] = 1.0; }", (5, 1, 1)),
        (8, "if (group.x < 5) { y[i] = 1.0; }", (5, 1, 1)),
        (8, "if (i < 9) { y[i] = 1.0; } if (i < 30) { y[i + 9] = 2.0; }", (4, 1, 1)),
        ("4, 2", "if (all(global.xy < vec2(9, 7))) { y[global.y * 9 + i] = 1.0; }", (3, 4, 1)),
        ("4, 1, 2", "if (i < 9 && global.z < 3) { y[global.z * 9 + i] = 1.0; }", (3, 1, 2)),
        (8, "y[i] = 1.0;", (None, 1, 1)),
        (8, "y[4 * i] = f32(i * 2654435761);", (None, 1, 1)),
        (8, "if (i < 268435456) { y[i] = 1.0; }", (1 << 25, 1, 1)),
        (8, "if (i < 9) { y[group.y * 9 + i] = 1.0; }", (2, None, 1)),
    ],
)
def test_the_smallest_dispatch_covers_the_bounds_checks(size, body, expected):
    assert smallest_dispatch(step_of(wgsl(body, size=size))) == expected


def test_a_dispatch_short_of_the_bounds_check_writes_less():
    assert lifted("if (i < 100) { y[i] = x[i]; }", (2,)).write_ranges == {"y": (0, 16 * 4)}


def test_a_lift_ends_when_its_budget_does():
    step = step_of(wgsl("var v = x[i];" + "v = sin(v);" * 200 + "y[i] = v;"))
    assert str(lift(step, Budget(2000))).count("sin") == 200
    with pytest.raises(TooMuchWork, match="over 500 steps"):
        lift(step, Budget(500))


def test_the_arrays_of_a_long_recurrence_print_each_term_once():
    turn = "y[2 * i] += sin(y[2 * i + 1]); y[2 * i + 1] += sin(y[2 * i]) * y[2 * i + 1];"
    text = str(lifted(f"for (var k = 0u; k < 40; k++) {{ {turn * 8} }}", [1], "y!"))
    assert 16 <= text.count("sin") <= 100


@pytest.mark.parametrize(
    ("size", "test", "expected"),
    [
        ("8, 8", "c <= r && r < 999", (125, 125, 1)),
        ("16, 1", "r >= 1 && r < 19 && c < 40", (3, 19, 1)),
        ("1, 1", "r >= 1 && c >= 1 && r < 5 && c < 7", (7, 5, 1)),
        ("8, 1", "r < 2 && c < select(8u, 40u, r == 1)", (5, 2, 1)),
    ],
    ids=["triangle", "interior rows", "interior", "rows of two widths"],
)
def test_a_guard_that_ties_two_axes(size, test, expected):
    body = f"let r = global.y; let c = global.x; if ({test}) {{ y[r * 999 + c] = 1.0; }}"
    assert smallest_dispatch(step_of(wgsl(body, size=size))) == expected
