import sys

import pytest

from grammar import ir, limits
from grammar.diagnostics import Unsupported
from grammar.frontend import load
from grammar.printer import format_module
from grammar.specialize import specialize
from grammar.walk import walk
from tests.support.wgsl import kernel, refusal


def chain(template, count):
    return "\n".join(template.format(n=n, next=n + 1) for n in range(count))


TOO_MUCH = {
    "characters of source": lambda: " " * (limits.SOURCE_CHARACTERS + 1),
    "lines in a file": lambda: "\n" * (limits.LINES + 1),
    "tokens": lambda: ";" * (limits.TOKENS + 1),
    "macros inside": lambda: chain("#define A{n} A{next}", 100) + "\nA0",
    "macro expansions": lambda: chain("#define A{n} A{next} A{next}", 40) + "\nA0",
    "characters from macros": lambda: "#define F(x) x x x x\n" + "F(" * 30 + "1" * 9999 + ")" * 30,
    "calls inside": lambda: kernel(
        "f0();", chain("fn f{n}() {{ f{next}(); }}", 200) + "fn f200() {}"
    ),
    "calls once inlined": lambda: kernel(
        "f0();", chain("fn f{n}() {{ f{next}(); f{next}(); }}", 40) + "fn f40() {}"
    ),
    "types inside": lambda: kernel(f"var a: {'array<' * 70}f32{', 1>' * 70};"),
    "bytes in one type": lambda: kernel("_ = &a;", "var<storage> a: array<vec4f, 1 << 30>;"),
    "bytes in a value": lambda: kernel("let a = array<f32, 100000000>();"),
    "invocations": lambda: "@compute @workgroup_size(100, 100) fn main() {}",
}
TOO_DEEP = {
    "blocks": lambda: kernel("{" * 1100 + "}" * 1100),
    "prefixes": lambda: kernel(f"_ = {'!' * 1100}true;"),
    "sum": lambda: kernel(f"_ = 1{' + 1' * 11000};"),
    "condition": lambda: "#if " + "(" * 1100,
    "constants": lambda: kernel("_ = c0;", chain("const c{n} = c{next};", 600) + "const c600 = 1;"),
    "overrides": lambda: kernel(
        "_ = o600;", "override o0 = 1;" + chain("override o{next} = o{n};", 600)
    ),
    "calls": lambda: kernel(
        "f3();", "fn f0() {}" + chain("fn f{next}() " + "{{" * 400 + "f{n}();" + "}}" * 400, 3)
    ),
}


def test_a_call_in_an_expression_counts_once():
    links = chain("fn g{n}(v: f32) -> f32 {{ return max(1, g{next}(v) * 2); }}", 40)
    source = kernel("_ = g0(1);", links + "fn g40(v: f32) -> f32 { return v; }")
    assert len(load(source, "k.wgsl").entry_points) == 1


@pytest.mark.parametrize("what", TOO_MUCH)
def test_too_much(what):
    assert what in refusal(TOO_MUCH[what](), Unsupported).message


@pytest.mark.parametrize("what", TOO_DEEP)
def test_too_deep(what):
    assert "levels of nesting" in refusal(TOO_DEEP[what](), Unsupported).message


@pytest.mark.parametrize(
    ("included", "what"),
    [('#include "a"', "includes inside"), ('#include "b"\n' * 1001, "1,000 includes")],
    ids=["itself", "too many"],
)
def test_runaway_includes(tmp_path, included, what):
    (tmp_path / "a").write_text(included)
    (tmp_path / "b").touch()
    assert what in refusal('#include "a"', Unsupported, include_dirs=[tmp_path]).message


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("x = x" + " + o" * 5000 + ";", 5000),
        ("x = " + "(" * 3000 + "x" + " * o)" * 3000 + ";", 3000),
        ("x = " + "max(o, " * 900 + "x" + ")" * 900 + ";", 900),
        ("if x > o {} else " * 900 + "{}", 900),
        (
            "loop { let a = x; if a > o { continue; } " * 60
            + "continuing { break if a > 0; } }" * 60,
            60,
        ),
    ],
    ids=["sum", "parentheses", "calls", "else if", "loops"],
)
def test_generated_code_within_the_limits_goes_through(body, count):
    before = sys.getrecursionlimit()
    module = load(kernel(f"var x = 0.0; {body}", "override o = 2.5;"), "k.wgsl")
    nodes = walk(specialize(module.entry_points[0], {}).function)
    assert sum(isinstance(node, ir.Literal) and node.value == 2.5 for node in nodes) == count
    assert format_module(module).count("o") > count
    assert sys.getrecursionlimit() == before
