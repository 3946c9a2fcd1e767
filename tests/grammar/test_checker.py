import pytest

from grammar import ir
from grammar.diagnostics import InvalidSource, Unsupported
from grammar.frontend import load
from grammar.walk import reachable, walk
from tests.support.wgsl import entry_of, kernel, marked, refusal

GLOBALS = """enable f16;
struct S { a: f32, b: vec3u }
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;
var<workgroup> counter: atomic<u32>;
var<private> f: f32; var<private> i: i32; var<private> u: u32; var<private> h: f16;
var<private> v: vec3f; var<private> m: mat2x3f; var<private> s: S;
fn nothing() {}
fn writes(p: ptr<storage, array<f32>, read_write>) {}"""


@pytest.mark.parametrize(
    ("expression", "type_"),
    [
        ("1 << u", "i32"),
        ("2 * h", "f16"),
        ("select(0, 1, f > 0)", "i32"),
        ("select(0, u, f > 0)", "u32"),
        ("pow(2, h)", "f16"),
        ("array(1, 2.0)[u]", "f32"),
        ("vec2(1, u)", "vec2<u32>"),
        ("v > vec3(0)", "vec3<bool>"),
        ("m * v.xy", "vec3<f32>"),
        ("v * m", "vec2<f32>"),
        ("m * transpose(m)", "mat3x3<f32>"),
        ("mat2x3h(m)", "mat2x3<f16>"),
        ("(&s).b.zy", "vec2<u32>"),
        ("&s.b", "ptr<private, vec3<u32>>"),
        ("frexp(v).exp", "vec3<i32>"),
        ("modf(h).whole", "f16"),
        ("atomicCompareExchangeWeak(&counter, 0, 1).exchanged", "bool"),
        ("counter + 1", "u32"),
        ("workgroupUniformLoad(&counter)", "u32"),
        ("subgroupShuffle(v, 1)", "vec3<f32>"),
        ("subgroupBallot(true)", "vec4<u32>"),
        ("bitcast<u32>(f)>>2u", "u32"),
        ("i<i || u>u", "bool"),
        ("array<vec2<f32>, (2>>1)>()", "array<vec2<f32>, 1>"),
    ],
)
def test_type_of_expression(expression, type_):
    (statement,) = entry_of(f"let x = {expression};", GLOBALS).function.body
    assert str(statement.symbol.type) == type_


@pytest.mark.parametrize(
    ("body", "underlined", "words"),
    [
        ("f = f / u;", "f / u", "cannot take f32 and u32"),
        ("u = 1.5;", "1.5", "must be u32"),
        ("u = u << i;", "i", "must be u32"),
        ("u = -u;", "-u", "cannot take u32"),
        ("u /= 0;", "u /= 0", "division by zero"),
        ("u = u >> 32;", "u >> 32", "32 bits"),
        ("f *= v;", "f *= v", "must be f32"),
        ("f++;", "f++", "need i32 or u32"),
        ("if u {}", "u", "must be bool"),
        ("v = max(v, 0.0);", "max(v, 0.0)", "`max` cannot take"),
        ("v = vec3f(f, f);", "vec3f(f, f)", "cannot be made"),
        ("s = S(1);", "S(1)", "takes 2 values"),
        ("f = bitcast<f32>(v);", "bitcast<f32>(v)", "cannot bitcast"),
        ("f = v.w;", "v.w", "no member"),
        ("f = v[3];", "v[3]", "out of bounds"),
        ("f = input[f];", "f", "an index"),
        ("f = outptu[0];", "outptu", "did you mean `output`?"),
        ("f = nothing();", "nothing()", "returns no value"),
        ("nothing(1);", "nothing(1)", "takes 0"),
        ("abs(f);", "abs(f)", "not used"),
        ("main();", "main", "entry point"),
        ("input[0] = 1;", "input[0]", "read-only"),
        ("writes(&input);", "input", "access mode"),
        ("v.xx = v.yx;", "v.xx", "repeat a component"),
        ("counter += 1;", "counter += 1", "atomicAdd"),
        ("let a = 1; a = 2;", "a", "cannot be assigned"),
        ("let a = 1; let a = 2;", "a", "declared twice"),
        ("{ let a = 1; } i = a;", "a", "unknown name"),
        ("let max = 1; i = max(1, 2);", "max(1, 2)", "cannot be called"),
        ("let a = input;", "input", "read whole"),
        ("let a = &v.x;", "&v.x", "no address"),
        ("u = arrayLength(&v);", "arrayLength(&v)", "run-time sized"),
        ("const a = f;", "f", "const-expression"),
        ("var a: array<f32, u>;", "u", "known before"),
        ("var a: array<f32, 0>;", "0", "at least 1"),
        ("var a;", "a", "type or a value"),
        ("var<workgroup> a: f32;", "a", "outside functions"),
        ("const_assert 1 > 2;", "const_assert 1 > 2", "fails"),
        ("break;", "break", "outside any loop"),
        ("switch i { default { continue; } }", "continue", "outside any loop"),
        ("return 1;", "return", "returns no value"),
        ("switch i { case 1 {} }", "switch i", "one `default`"),
        ("switch i { case 1, 2 - 1, default {} }", "2 - 1", "twice"),
        ("switch i { case 1u, default {} }", "switch i", "all i32 or all u32"),
        ("loop { break; continuing { return; } }", "return", "cannot leave"),
        ("loop { continuing {} break; }", "continuing", "must come last"),
        ("loop { break if true; }", "break if true", "must come last"),
        ("loop { continue; let a = 1; continuing { break if a > 0; } }", "a", "skips"),
        ("if true return;", "return", "needs braces"),
        ("let loop = 1;", "loop", "keyword"),
        ("f = (1 + ;", ";", "expected an expression"),
        ("f = true ? 1 : 2;", "?", "select("),
        ("i = 012;", "012", "not a number"),
        ("/* /* */", "/*", "never closed"),
    ],
)
def test_invalid_statement(body, underlined, words):
    diagnostic = refusal(kernel(body, GLOBALS), InvalidSource)
    assert (diagnostic.span.text, marked(diagnostic)) == (body, underlined)
    assert words in f"{diagnostic.message} {diagnostic.help}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("fn a() { b(); } fn b() { a(); }", "a -> b -> a"),
        ("struct A { a: array<A, 2> }", "in terms of itself"),
        ("const a = 1; fn a() {}", "declared twice"),
        ("struct A { a: f32, a: f32 }", "declared twice"),
        ("fn a(x: bool) -> f32 { if x { return 1; } }", "without returning"),
        ("fn a() -> f32 { loop { break; } }", "without returning"),
        ("fn a(x: array<f32>) {}", "pass a pointer"),
        ("const a = 1h;", "enable f16"),
        ("var a: f32;", "address space"),
        ("var<storage, write> a: f32;", "access mode"),
        ("var<storage> a: bool;", "bool"),
        ("var<storage> a: atomic<u32>;", "read_write"),
        ("var<uniform> a: array<vec4f>;", "without a size"),
        ("var<workgroup> a = 1;", "initial value"),
        ("@binding(0) var<private> a: f32;", "not an attribute"),
        ("struct A { a: array<f32>, b: f32 }", "the last"),
        ("struct A { @align(12) a: f32 }", "power of two"),
        ("struct A { @size(2) a: f32 }", "at least 4"),
        ("override a: vec2f;", "scalar"),
        ("override n = 1; var<private> a: array<f32, n>;", "only a workgroup array"),
        ("@id(1) override a = 1; @id(1) override b = 1;", "given twice"),
        ("@compute fn a() {}", "no workgroup size"),
        ("@compute @workgroup_size(0) fn a() {}", "at least 1"),
        ("@compute @workgroup_size(1.0) fn a() {}", "type mismatch"),
        ("@compute @workgroup_size(1) fn a(x: u32) {}", "@builtin"),
        ("@compute @workgroup_size(1) fn a(@builtin(workgroup_id) x: u32) {}", "vec3<u32>"),
        ("@compute @workgroup_size(1) fn a(@builtin(position) x: vec4f) {}", "compute"),
        (
            kernel(
                "_ = a + b;", "@binding(0) var<storage> a: f32; @binding(0) var<uniform> b: f32;"
            ),
            "same group and binding",
        ),
    ],
)
def test_invalid_declaration(text, words):
    diagnostic = refusal(text, InvalidSource)
    assert words in f"{diagnostic.message} {diagnostic.help}"


def test_a_missing_semicolon_is_reported_where_it_belongs():
    diagnostic = refusal(kernel("let a = 1\nlet b = 2;"), InvalidSource)
    assert diagnostic.message == "syntax error: expected `;`, found `let`"
    assert str(diagnostic.span) == "k.wgsl:3:10"


@pytest.mark.parametrize(
    ("body", "declarations", "underlined"),
    [
        ("_ = t;", "@group(0) @binding(0) var t: texture_cube<f32>;", "texture_cube<f32>"),
        ("helper();", "fn helper() { _ = dpdx(1.0); }", "dpdx"),
        ("var q: ray_query;", "enable wgpu_ray_query;", "ray_query"),
        ("var x: f64;", "", "f64"),
        ("let x = 1lu;", "", "1lu"),
        ("loop {}", "", "loop"),
    ],
)
def test_unsupported_is_named(body, declarations, underlined):
    diagnostic = refusal(kernel(body, declarations), Unsupported)
    assert marked(diagnostic) == underlined
    assert underlined.partition("<")[0] in diagnostic.message


def test_other_stages_and_unsupported_entry_points_leave_the_rest_usable():
    others = """
        @group(0) @binding(0) var picture: texture_multisampled_2d<f32>;
        fn texel() -> vec4f { return textureLoad(picture, vec2(0), 0); }
        @fragment fn shade() -> @location(0) vec4f { discard; return texel(); }
        @compute @workgroup_size(1) fn blit() { _ = texel(); }"""
    module = load(kernel("", others), "k.wgsl")
    assert [entry.name for entry in module.entry_points] == ["main"]
    assert [(name, why.span.line) for name, why in module.unsupported] == [("blit", 2)]


@pytest.mark.parametrize("text", ["", "// nothing", "enable other; @vertex fn v() {}"])
def test_a_module_may_have_no_entry_points(text):
    assert load(text, "k.wgsl").entry_points == ()


def test_struct_layout_is_that_of_the_specification():
    (variable,) = entry_of(
        "_ = &b;",
        """struct A { u: f32, v: f32, w: vec2f, @size(16) x: f32 }
        struct B { a: vec2f, b: vec3f, c: f32, d: f32, @align(16) e: A, f: vec3f,
                   g: array<A, 3>, h: i32 }
        var<storage> b: B;""",
    ).variables
    offsets = [member.offset for member in variable.type.members]
    assert (offsets, variable.type.size) == ([0, 16, 28, 32, 48, 80, 96, 192], 208)


def test_an_entry_point_lists_what_it_uses_in_binding_order():
    entry = entry_of(
        "tile[0] = helper();",
        """var<workgroup> tile: array<f32, size>;
        @group(1) @binding(0) var<storage> late: f32;
        @group(0) @binding(5) var<uniform> early: f32;
        @group(0) @binding(0) var<uniform> unused: f32;
        override base = 2; override size = base * 2; override idle = 1;
        fn helper() -> f32 { return late + early; }""",
    )
    assert [one.name for one in entry.variables] == ["early", "late", "tile"]
    assert [one.name for one in entry.overrides] == ["base", "size"]


def test_an_initializer_sees_the_name_that_it_shadows():
    outer, inner = entry_of("let a = 1; { let a = a + 1; }").function.body
    assert inner.value.left.symbol is outer.symbol


def test_a_compound_assignment_evaluates_its_place_once():
    entry = entry_of("output[next()] += 1;", GLOBALS + "fn next() -> u32 { u++; return u; }")
    assert sum(isinstance(node, ir.Call) for node in walk(entry.function)) == 1


def test_reachable_enters_each_function_once():
    entry = entry_of("a(); a(); b();", "fn a() { b(); } fn b() {}")
    functions = [node.name for node in reachable(entry.function) if isinstance(node, ir.Function)]
    assert functions == ["main", "a", "b"]
