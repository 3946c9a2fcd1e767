"""The same shaders go to Chromium and to nxpu: both accept them, and compute the same."""

import numpy as np
import pytest

import nxpu
from tests.support.chromium import webgpu
from tests.support.command import Model, assert_close, floats

X = "@group(0) @binding(0) var<storage> x: array<f32>;"
Y = "@group(0) @binding(1) var<storage, read_write> y: array<f32>;"
BYTES = "@group(0) @binding(0) var<storage> x: buffer;"
TEXTURE = "@group(0) @binding(0) var t: {}; @group(0) @binding(2) var s: sampler;"
COUNTER = "var<private> turn: u32; fn next() -> u32 { turn++; return turn % 2; }"
GROUPS, SIZE = (2, 3, 1), 48


def shader(body, before=X, ids="", attributes=""):
    return f"""{before} {Y}
        @compute @workgroup_size(4, 2) {attributes}
        fn main(@builtin(global_invocation_index) i: u32, {ids}) {{ {body} }}"""


COMPUTED = {
    "linear indices": shader(
        "y[i] = x[i] + f32(group);", ids="@builtin(workgroup_index) group: u32"
    ),
    "swizzle assignment": shader(
        "var v = vec4(x[i], 1, 2, 3); v.wx = v.xy; v.zy *= vec2(x[47 - i], 5); v.yzw.xy += v.wx;"
        "y[i] = dot(v, vec4(1.0, 10, 100, 1000));"
    ),
    "a swizzle is read after its index": shader(
        "v = vec3(x[i], 1, 2); y[i] = v.zx[bump()];",
        X + "var<private> v: vec3f; fn bump() -> u32 { v.x += 7; return 1; }",
    ),
    "a value is made before its index": shader(
        "v = vec3(x[i], 1, 2); y[i] = (v + 0).zx[bump()];",
        X + "var<private> v: vec3f; fn bump() -> u32 { v.x += 7; return 1; }",
    ),
    "a compound assignment finds its place once": shader(
        "var a = array(x[i], 2); a[next()] += f32(next()) + 3; y[i] = a[0] + 10 * a[1];",
        X + COUNTER,
    ),
    "operands go from left to right": shader(
        "y[i] = x[i] + f32(next()) * 3 - f32(next()) + select(f32(next()), 5, next() == 1);",
        X + COUNTER,
    ),
    "a buffer as vectors": shader(
        "let v = bufferView<array<vec2f>>(&x, 16); y[i] = v[i / 3][i % 2];", BYTES
    ),
    "a buffer as a struct": shader(
        "let s = bufferView<S>(&x, 0); y[i] = s.gain * s.rest[i % 40];",
        BYTES + "struct S { gain: f32, @align(16) rest: array<f32> }",
    ),
    "a view of workgroup memory": shader(
        "let v = bufferView<array<f32, 8>>(&w, 0); v[lane] = x[i]; workgroupBarrier();"
        "y[i] = bufferView<array<vec2f, 4>>(&w, 0)[i % 4].y;",
        X + "var<workgroup> w: buffer<32>;",
        "@builtin(local_invocation_index) lane: u32",
    ),
    "pointers to parts": shader(
        "var m = mat2x2(x[i], 1, 2, 3); twice(&m[0]); let p = &m; y[i] = p[0].x - p[1][1];",
        X + "fn twice(p: ptr<function, vec2f>) { p.x *= 2; }",
    ),
    "a positive power": shader("y[i] = pow(abs(x[i]) + 0.5, 2.5) + pow(2.0, x[i]);"),
}
ACCEPTED = [
    *(
        shader("y[i] = x[i];", f"enable {name}; {X}")
        for name in ("subgroups", "clip_distances", "subgroups, subgroup_size_control")
    ),
    shader("y[i] = x[i] * gain;", X + "var<immediate> gain: f32;"),
    shader("y[i] = x[i] * u[1];", X + "@group(1) @binding(0) var<uniform> u: array<f32, 4>;"),
    shader(
        "y[i] = subgroupAdd(x[i]) + f32(g + n);",
        "enable subgroups;" + X,
        "@builtin(subgroup_id) g: u32, @builtin(num_subgroups) n: u32",
    ),
    shader("y[i] = x[i];", "enable subgroups, subgroup_size_control;" + X, "", "@subgroup_size(4)"),
    shader("y[i] = f32(bufferLength(&x));", BYTES),
    shader("y[i] = f32(arrayLength(bufferArrayView<array<u32>>(&x, 8, 32)));", BYTES),
    shader("let u = t; y[i] = textureLoad(u, vec2(i), 0).x;", TEXTURE.format("texture_2d<f32>")),
    shader(
        "y[i] = textureSampleBaseClampToEdge(t, s, vec2(0.5)).y + textureLoad(t, vec2(i)).x;",
        TEXTURE.format("texture_external"),
    ),
    shader(
        "textureStore(t, vec2(i), textureLoad(t, vec2(i)) + 1); textureBarrier();",
        TEXTURE.format("texture_storage_2d<r32float, read_write>"),
    ),
    shader(
        "y[i] = textureLoad(t, vec2(i)).x;", TEXTURE.format("texture_storage_2d<rg8unorm, read>")
    ),
    shader("@diagnostic(off, subgroup_uniformity) { y[i] = x[i]; } _ = &x; _ = 1 << 40; _ = i;"),
    shader("switch i { case 1, default, { y[i] = 0x1p-2f; } case 2u: {} }"),
]
REJECTED = [
    shader("var v = vec4f(); v.xx = vec2f();"),
    shader("var v = vec4f(); v.xy = vec3f();"),
    shader("let v = vec4f(); v.xy = vec2f();"),
    shader("var v = vec4f(); let p = &v.xy;"),
    shader("y[i] = bufferView<vec4f>(&x, 4).x;", BYTES),
    shader("*bufferView<f32>(&x, 0) = 1;", BYTES),
    shader("gain = 1;", "var<immediate> gain: f32;"),
    shader("y[i] = textureLoad(t, vec2(i)).x;", TEXTURE.format("texture_2d<f32>")),
    shader("textureStore(t, vec2(i), vec4f());", TEXTURE.format("texture_2d<f32>")),
    shader("y[i] = pow(-2.0, 0.5);"),
]


@pytest.fixture(scope="module")
def browser(chromium, tmp_path_factory):
    with webgpu(chromium, tmp_path_factory.mktemp("page")) as gpu:
        yield gpu


def test_nxpu_accepts_each_language_feature_that_chromium_has(browser, work):
    work.write("k.wgsl", shader("", f"requires {', '.join(browser.language_features)};"))
    work.nxpu("check k.wgsl")


@pytest.mark.parametrize("text", ACCEPTED, ids=range(len(ACCEPTED)))
def test_both_accept(browser, work, text):
    assert browser.errors(text) == []
    work.write("k.wgsl", text)
    work.nxpu("check k.wgsl")


@pytest.mark.parametrize("text", REJECTED, ids=range(len(REJECTED)))
def test_both_reject(browser, work, text):
    assert browser.errors(text)
    work.write("k.wgsl", text)
    assert "k.wgsl:" in work.nxpu("check k.wgsl", status=1).output


@pytest.mark.parametrize("name", COMPUTED)
def test_the_model_gives_what_chromium_gives(browser, name):
    text, x = COMPUTED[name], floats(SIZE)
    expected = browser.run(text, [x, np.zeros(SIZE, np.float32)], GROUPS)
    result = nxpu.compile(nxpu.Source(text), dispatch=list(GROUPS), shapes={"x": [SIZE]})
    assert_close(Model(result.model)(x=x)["y"], expected)
