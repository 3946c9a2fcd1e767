"""Kernels that read and write textures, against wgpu."""

import numpy as np
import pytest

import nxpu
from tests.support.command import Model, floats
from tests.support.webgpu_host import Host, open_device

WIDTH, HEIGHT = 12, 10
FILTERING = 2 / 255
"""A GPU keeps about eight bits of a filter's weights."""
OUT = "@group(0) @binding({}) var<storage, read_write> y: array<vec4f>;"
SAMPLED = "@group(0) @binding(0) var t: texture_2d<f32>; @group(0) @binding(1) var s: sampler;"


@pytest.fixture(scope="module")
def host():
    return Host(open_device())


def kernel(declarations, body):
    return f"""{declarations} @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) n: vec3u) {{
            let i = (id.z * n.y + id.y) * n.x + id.x;
            let uv = (vec2f(id.xy) + 0.5) / vec2f(n.xy);
            {body}
        }}"""


def pixels(dtype, channels=4, layers=1, size=(WIDTH, HEIGHT)):
    shape = (layers, size[1], size[0], channels)
    if np.dtype(dtype).kind == "f":
        return floats(*shape).astype(dtype)
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def texture(host, format_, data, usage="TEXTURE_BINDING"):
    size = data.shape[2::-1]
    made = host.device.create_texture(size=size, format=format_, usage=f"{usage}|COPY_DST|COPY_SRC")
    host.device.queue.write_texture({"texture": made}, data, layout(data), size)
    return made


def layout(data):
    return {"bytes_per_row": data.strides[1], "rows_per_image": data.shape[1]}


def on_gpu(host, text, groups, *bindings):
    y = host.empty("y", 4 * int(np.prod(groups)))
    host.run(text, *bindings, y, groups=groups)
    return host.read(y)


def compiled(text, groups, format_, data, **options):
    textures = {"t": {"size": list(data.shape[2::-1]), "format": format_}}
    result = nxpu.compile(nxpu.Source(text), dispatch=list(groups), textures=textures, **options)
    model = Model(result.model)
    assert model.inputs["t"]["dtype"] == data.dtype
    assert tuple(model.inputs["t"]["shape"]) == data.shape
    return model


def arithmetic(model):
    return [op for op in model.ops if op not in ("RESHAPE", "DELEGATE")]


@pytest.mark.parametrize(
    ("format_", "dtype", "channels", "scalar"),
    [
        ("rgba8unorm", np.uint8, 4, "f32"),
        ("bgra8unorm", np.uint8, 4, "f32"),
        ("rgba8unorm-srgb", np.uint8, 4, "f32"),
        ("rgba8snorm", np.int8, 4, "f32"),
        ("r8unorm", np.uint8, 1, "f32"),
        ("rg8uint", np.uint8, 2, "u32"),
        ("rgba16float", np.float16, 4, "f32"),
        ("rg16sint", np.int16, 2, "i32"),
        ("r32float", np.float32, 1, "f32"),
    ],
)
def test_a_load_decodes_each_format(host, format_, dtype, channels, scalar):
    declarations = f"@group(0) @binding(0) var t: texture_2d_array<{scalar}>;" + OUT.format(1)
    text = kernel(declarations, "y[i] = vec4f(textureLoad(t, id.xy, id.z, 0));")
    data, groups = pixels(dtype, channels, layers=2), (WIDTH, HEIGHT, 2)
    view = texture(host, format_, data).create_view(dimension="2d-array")
    expected = on_gpu(host, text, groups, view)
    # lavapipe approximates the curve of sRGB.
    allowed = 2e-3 if format_.endswith("srgb") else 1e-6
    model = compiled(text, groups, format_, data)
    np.testing.assert_allclose(model(t=data)["y"], expected, atol=allowed)


@pytest.mark.parametrize("address", ["clamp-to-edge", "repeat", "mirror-repeat"])
@pytest.mark.parametrize("filter_", ["nearest", "linear"])
def test_a_sampler_past_the_edges(host, filter_, address):
    text = kernel(SAMPLED + OUT.format(2), "y[i] = textureSampleLevel(t, s, uv * 1.5 - 0.26, 0);")
    data, groups = pixels(np.uint8), (9, 5)
    modes = {"address_mode_u": address, "address_mode_v": address}
    sampler = host.device.create_sampler(mag_filter=filter_, min_filter=filter_, **modes)
    expected = on_gpu(host, text, groups, texture(host, "rgba8unorm", data).create_view(), sampler)
    samplers = {"s": {"filter": filter_, "address": address}}
    model = compiled(text, groups, "rgba8unorm", data, samplers=samplers)
    np.testing.assert_allclose(model(t=data)["y"], expected, atol=FILTERING)


@pytest.mark.parametrize("groups", [(7, 7), (6, 5), (4, 2), (24, 20), (17, 13)])
def test_a_linear_sampler_is_a_resize(host, groups):
    text = kernel(SAMPLED + OUT.format(2), "y[i] = textureSampleLevel(t, s, uv, 0);")
    data = pixels(np.uint8)
    sampler = host.device.create_sampler(mag_filter="linear", min_filter="linear")
    expected = on_gpu(host, text, groups, texture(host, "rgba8unorm", data).create_view(), sampler)
    model = compiled(text, groups, "rgba8unorm", data, samplers={"s": {"filter": "linear"}})
    np.testing.assert_allclose(model(t=data)["y"], expected, atol=FILTERING)
    assert len(arithmetic(model)) <= 3 and "GATHER" not in model.ops, model.ops


def test_a_store_rounds_and_clamps(host):
    declarations = """@group(0) @binding(0) var t: texture_2d<f32>;
        @group(0) @binding(1) var y: texture_storage_2d<rgba8unorm, write>;"""
    text = kernel(declarations, "textureStore(y, id.xy, textureLoad(t, id.xy, 0).bgra + 0.5);")
    data, groups, empty = pixels(np.float32), (WIDTH + 2, HEIGHT), pixels(np.uint8) * 0
    target = texture(host, "rgba8unorm", empty, "STORAGE_BINDING")
    source = texture(host, "rgba32float", data)
    host.run(text, source.create_view(), target.create_view(), groups=groups)
    expected = host.device.queue.read_texture({"texture": target}, layout(empty), target.size)
    size = [WIDTH, HEIGHT]
    textures = {"t": {"size": size, "format": "rgba32float"}, "y": {"size": size}}
    model = Model(nxpu.compile(nxpu.Source(text), dispatch=list(groups), textures=textures).model)
    assert model.outputs["y"]["dtype"] == np.uint8
    np.testing.assert_array_equal(model(t=data)["y"], np.frombuffer(expected, np.uint8))


PREPARE = kernel(
    SAMPLED + "@group(0) @binding(2) var<storage, read_write> image: array<f32>;",
    """let c = textureSampleLevel(t, s, uv, 0).rgb;
    let v = (c - vec3(0.485, 0.456, 0.406)) / vec3(0.229, 0.224, 0.225);
    for (var k = 0u; k < 3; k++) { image[i * 3 + k] = v[k]; }""",
)
CONVOLVE = kernel(
    """@group(0) @binding(0) var<storage> image: array<f32>;
    @group(0) @binding(1) var<storage> taps: array<vec4f>;"""
    + OUT.format(2),
    """var sum = vec4f();
    for (var r = 0u; r < 3; r++) { for (var q = 0u; q < 3; q++) { for (var k = 0u; k < 3; k++) {
        sum += image[((id.y + r) * 16 + id.x + q) * 3 + k] * taps[(r * 3 + q) * 3 + k];
    } } }
    y[i] = max(sum, vec4f());""",
)
MANIFEST = """outputs = ["y"]
textures.t = { size = [40, 30], format = "rgba8unorm" }
samplers.s = { filter = "linear" }
step = [{ kernel = "prepare.wgsl", dispatch = [16, 16] },
        { kernel = "convolve.wgsl", dispatch = [14, 14] }]"""


def test_a_picture_is_resized_normalized_and_convolved_by_one_native_model(host, work):
    data, taps = pixels(np.uint8, size=(40, 30)), floats(27, 4) / 27
    image = host.empty("image", 16 * 16 * 3)
    sampler = host.device.create_sampler(mag_filter="linear", min_filter="linear")
    view = texture(host, "rgba8unorm", data).create_view()
    host.run(PREPARE, view, sampler, image, groups=(16, 16))
    expected = on_gpu(host, CONVOLVE, (14, 14), image, host.upload("taps", taps))
    files = {"prepare.wgsl": PREPARE, "convolve.wgsl": CONVOLVE, "pipeline.toml": MANIFEST}
    for name, contents in {**files, "weights/taps.bin": taps}.items():
        work.write(name, contents)
    work.nxpu("compile pipeline.toml --weights weights")
    model = work.model()
    np.testing.assert_allclose(model(t=data)["y"], expected, atol=FILTERING)
    assert {"RESIZE_BILINEAR", "CONV_2D"} <= set(model.ops), model.ops
    assert len(arithmetic(model)) <= 6, model.ops
