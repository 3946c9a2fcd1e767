import pytest

from grammar.diagnostics import BadInput, InvalidSource
from grammar.frontend import load
from grammar.source.preprocess import preprocess
from tests.support.wgsl import kernel, marked, refusal


def expand(text, **defines):
    return " ".join(" ".join(one.code for one in preprocess(text, "k", defines, ()).lines).split())


@pytest.mark.parametrize(
    ("text", "defines", "result"),
    [
        ("#define A B\n#define B 2\nA AB 1A\n#undef B\nA", {}, "2 AB 1A B"),
        ("#define A 1\n#undef A\nA", {"A": "7"}, "7"),
        ("#define A A + 1\nA", {}, "A + 1"),
        ("#define A 1 + \\\n 2 // three\nA", {}, "1 + 2"),
        ("#define F(x, y) (y-x)\nF(g(1, 2), F(3, 4)) F", {}, "((4-3)-g(1, 2)) F"),
        ("#define F (x)\nF", {}, "(x)"),
        ("#define V(n) vec ## n\nV(N)", {"N": "4"}, "vec4"),
        ("{{A}}u {{ A }} $A ${A}u", {"A": "4"}, "4u 4 4 4u"),
        ("const N = {{N}};", {"N": "4"}, "const N = 4;"),
        ("a // $X {{Y}}\n/*\n#error no\n*/ b", {}, "a b"),
        ("#ifdef A\na\n#elif B\nb\n#else\nc\n#endif", {"B": ""}, "b"),
        ("#ifndef A\na\n#elif 1\nb\n#endif", {}, "a"),
        ("#if 0\n#if (\n$X\n#else\n#bad\n#endif\n#else\nb\n#endif", {}, "b"),
    ],
)
def test_expansion(text, defines, result):
    assert expand(text, **defines) == result


@pytest.mark.parametrize(
    ("condition", "truth"),
    [
        ("EMPTY", True),
        ("ZERO || UNSET", False),
        ("defined(ZERO) && defined EMPTY && !defined(UNSET)", True),
        ("N == 0x40 && N > 63u", True),
        ("1 + 2 * 3 == 7 && 8 - 4 - 2 == 2 && (1 << 3 | 1) == 9", True),
        ("-7 / 2 == -3 && -7 % 2 == -1 && ~0 == -1", True),
        ("ZERO && 1 / ZERO", False),
        ("N ? ZERO : 1", False),
    ],
)
def test_condition(condition, truth):
    text = f"#if {condition}\nyes\n#else\nno\n#endif"
    assert expand(text, EMPTY="", ZERO="0", N="64u") == ("yes" if truth else "no")


@pytest.mark.parametrize(
    ("text", "kind", "line", "words"),
    [
        ("\n#if 1\n", InvalidSource, 2, "never closed"),
        ("#endif", InvalidSource, 1, "without `#if`"),
        ("#if 1\n#else\n#else\n#endif", InvalidSource, 3, "after `#else`"),
        ("#if 1 +\n#endif", InvalidSource, 1, "incomplete"),
        ("#import x", InvalidSource, 1, "unknown directive"),
        ("#define F(x) x\nF(1, 2)", InvalidSource, 2, "takes 1"),
        ("#error pick a type", BadInput, 1, "pick a type"),
        ('#include "absent.inc"', BadInput, 1, "-I DIR"),
        ("\nconst a = {{SIZE}};", BadInput, 2, "-D SIZE=VALUE"),
        ("#define A 1\nconst a = SIZE;", InvalidSource, 2, "-D SIZE=VALUE"),
    ],
)
def test_refusal(text, kind, line, words):
    diagnostic = refusal(text, kind)
    assert diagnostic.span.line == line
    assert words in f"{diagnostic.message} {diagnostic.help}"


@pytest.mark.parametrize(
    ("value", "underlined"),
    [("LONG + E wrong + LONG", "wrong"), ("LONG + BAD", "BAD"), ("/* é */\t$N + wrong", "wrong")],
)
def test_places_are_those_of_the_text_as_written(value, underlined):
    text = f"#define LONG (1 + 2 + 3)\n#define E\n#define BAD 1 + wrong\nconst a = {value};"
    diagnostic = refusal(text, InvalidSource, defines={"N": "12345"})
    assert (diagnostic.span.line, marked(diagnostic)) == (4, underlined)


def test_includes_are_found_listed_and_blamed(tmp_path):
    library = tmp_path / "my library"
    library.mkdir()
    (tmp_path / "near.inc").write_text("#pragma once\n#include <far.inc>\nconst near = far;")
    (library / "near.inc").write_text("hidden by the one beside the kernel")
    (library / "far.inc").write_text("\r\nconst far = VALUE;", "utf-16")
    text = '#include "near.inc"\n#include "near.inc"\nconst_assert near == 3;'
    options = {"file": str(tmp_path / "k.wgsl"), "include_dirs": [library]}
    module = load(text, defines={"VALUE": "3"}, **options)
    assert module.includes == (str(tmp_path / "near.inc"), str(library / "far.inc"))
    assert str(refusal(text, **options).span) == f"{library / 'far.inc'}:2:13"


def test_bindings_without_numbers_are_taken_in_order():
    declarations = """var<storage> a: f32; var<private> p: f32; var<uniform> b: f32;
        @group(0) @binding(1) var<storage> c: f32; @group(1) var<storage> d: f32;
        var<push_constant> e: f32;"""
    module = load(kernel("", declarations), "k.wgsl")
    slots = {one.name: one.slot for one in module.variables}
    assert slots == {"a": (0, 0), "p": None, "b": (0, 2), "c": (0, 1), "d": (1, 0), "e": (0, 3)}
    assert "@group(0) @binding(3) var<uniform> e" in module.text
    assert "@group(1) @binding(0) var<storage> d" in module.text
