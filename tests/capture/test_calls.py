"""The less usual calls of WebGPU: each is in the model, or is an error."""

import platform
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nxpu
from grammar.diagnostics import BadInput, Unsupported
from lowering.recording.inference.choices import Choices
from nxpu_cli.capture.recording import write_recording
from tests.support import webgpu_apps as apps
from tests.support.command import Model, assert_close, floats
from tests.support.command import nxpu as command
from tests.support.traces import doubling_records, encode
from tests.support.webgpu_apps import BYTES, N, kernel
from tests.support.webgpu_host import Host, recording

X = floats(N)


def model_in(folder):
    return Model(nxpu.compile(folder / "out/pipeline.toml").model)


def bound_by_hand(host, code, buffers, prepare, dynamic=False, **layout):
    """Runs a kernel from one buffer into another, with the layout that its pipeline gives back."""
    device = host.device
    kinds = {"type": "read-only-storage", "has_dynamic_offset": dynamic}, {"type": "storage"}
    slots = [{"binding": i, "visibility": 4, "buffer": kind} for i, kind in enumerate(kinds)]
    groups = [device.create_bind_group_layout(entries=slots)]
    pipeline = device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=groups, **layout),
        compute={"module": device.create_shader_module(code=code)},
    )
    ranges = [{"buffer": buffer, "size": BYTES} for buffer in buffers]
    entries = [{"binding": i, "resource": each} for i, each in enumerate(ranges)]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    with host.encoder() as encoder:
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group, [256] * dynamic)
        prepare(compute)
        compute.dispatch_workgroups(1)
        compute.end()


def test_a_dynamic_offset_counts_in_a_layout_that_a_pipeline_gave(capture, tmp_path):
    def app(host):
        x, y = host.empty("x", 128), host.empty("y", N)

        def run(values, turn):
            host.write(x, values, 256)
            bound_by_hand(host, apps.SINE, (x, y), lambda _: None, dynamic=True)
            host.read(y)

        return run

    capture(app)
    assert_close(model_in(tmp_path)(x=X)["y"], np.sin(X))


def test_immediates_are_params(device, tmp_path):
    try:
        device = device.adapter.request_device_sync(
            required_features=["immediates"], required_limits={"max-immediate-size": 16}
        )
    except Exception as error:
        pytest.skip(f"this wgpu has no immediates: {error}")
    code = "struct P { gain: f32, shift: f32 }\nvar<immediate> p: P;\n"
    code += kernel("b[i] = p.gain * a[i] + p.shift;", "a", "b!")
    host = Host(device)
    with recording(tmp_path) as trace:
        x, y = host.empty("x", N), host.empty("y", N)
        for turn in range(2):

            def prepare(compute, turn=turn):
                compute.set_immediates(0, struct.pack("2f", 3, 99), 0, 8)
                compute.set_immediates(4, struct.pack("f", turn), 0, 4)

            host.write(x, floats(N, seed=turn))
            bound_by_hand(host, code, (x, y), prepare, immediate_size=8)
            host.read(y)
    write_recording(trace, tmp_path / "out", Choices())
    assert_close(model_in(tmp_path)(x=X, shift=7)["y"], 3 * X + 7)


def test_textures_are_inputs_results_and_outputs(capture, tmp_path):
    halve = kernel(
        "let at = vec2(i % 2u, i / 2u);"
        "textureStore(small, at, textureSampleLevel(image, soft, (vec2f(at) + 0.5) / 2, 0));",
        *("var image: texture_2d<f32>", "var soft: sampler"),
        "var small: texture_storage_2d<rgba32float, write>",
        threads=4,
    )

    def app(host):
        device, usage = host.device, "TEXTURE_BINDING|STORAGE_BINDING|COPY_DST|COPY_SRC"
        image = device.create_texture(label="image", size=(4, 4), format="rgba8unorm", usage=usage)
        small = device.create_texture(label="small", size=(2, 2), format="rgba32float", usage=usage)
        soft = device.create_sampler(mag_filter="linear", min_filter="linear")

        def run(values, turn):
            # Rows of 16 bytes, 32 apart. Each square of four texels has a whole mean.
            pixels = np.random.default_rng(turn).integers(0, 64, 128, np.uint8) * 4
            device.queue.write_texture({"texture": image}, pixels, {"bytes_per_row": 32}, (4, 4, 1))
            host.run(halve, image.create_view(), soft, small.create_view())
            device.queue.read_texture({"texture": small}, {"bytes_per_row": 32}, (2, 2, 1))

        return run

    assert "inputs: image\ninfo: outputs: small\n" in capture(app)
    pixels = np.random.default_rng(9).integers(0, 256, (2, 2, 2, 2, 4))
    assert_close(model_in(tmp_path)(image=pixels)["small"], pixels.mean((1, 3)) / 255)


def test_a_call_that_the_recorder_does_not_know_is_an_error(capture, monkeypatch):
    from wgpu.backends.wgpu_native import _api

    def app(host):
        host.device.queue.fill_buffer()
        return apps.plain(host)

    monkeypatch.setattr(_api.GPUQueue, "fill_buffer", lambda self: None, raising=False)
    with pytest.raises(BadInput, match="could not follow 'a call of fill_buffer'"):
        capture(app)


def test_a_shader_in_another_language_spoils_what_it_is_given(tmp_path):
    records = doubling_records()
    glsl = {"op": "shader", "id": 1, "code": "#version 450\nvoid main() {}"}
    for index in [i for i, record in enumerate(records) if "bindings" in record][::-1]:
        given = records[index]["bindings"][1:2]
        records.insert(index, {**records[index], "shader": 1, "bindings": given})
    (tmp_path / "t.nxtrace").write_bytes(encode([records[0], glsl, *records[1:]]))
    with pytest.raises(Unsupported, match="`x` comes from a kernel, which nxpu cannot read"):
        write_recording(tmp_path / "t.nxtrace", tmp_path / "out", Choices())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not shutil.which("cc"), reason="no cc")
def test_a_program_that_links_webgpu_h_is_recorded(device, tmp_path):
    import wgpu

    resources, app = Path(wgpu.__file__).parent / "resources", tmp_path / "app"
    if not (libraries := list(resources.glob("libwgpu_native*.so"))):
        pytest.skip("this wgpu does not bring its library")
    (tmp_path / "libwgpu_native.so").symlink_to(libraries[0])
    linking = f"-L{tmp_path}", "-lwgpu_native", f"-Wl,-rpath,{tmp_path}"
    source = Path(__file__).with_name("native_app.c")
    subprocess.run(["cc", source, "-I", resources, *linking, "-o", app], check=True)
    command("capture", "-o", tmp_path / "m.tflite", "--", app)
    assert_close(Model(tmp_path / "m.tflite")(x=X[:4])["y"], 3 * X[:4] + [10, 20, 30, 40])
