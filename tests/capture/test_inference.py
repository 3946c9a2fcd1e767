"""A recording, run on new inputs, must give what its program gives."""

import tomllib

import numpy as np
import pytest

from grammar.diagnostics import BadInput, Unsupported
from lowering.recording.inference.choices import Choices
from nxpu_cli.capture.recording import write_recording
from tests.support import webgpu_apps as apps
from tests.support.webgpu_apps import BYTES, N
from tests.support.webgpu_host import Host, ManifestOnGpu

FINDINGS = {
    apps.plain: ["inputs: x\n", "outputs: y\n", "weights (64 bytes): w"],
    apps.pool: ["inputs: a\n", "weights (64 bytes): b_1"],
    apps.arena: ["inputs: w\n", "weights (512 bytes): w_2"],
    apps.in_place: ["inputs: x\n", "outputs: x\n"],
    apps.overwritten_after_copy: ["outputs: y, saved"],
    apps.cleared: ["inputs: x\ninfo: outputs: total"],
    apps.recurrent: ["state: memory\n"],
    apps.scratch_in_output: ["inputs: x\ninfo: outputs: y"],
    apps.one_heap: ["inputs: x\n", "state: x_2\n"],
    apps.ping_pong: ["state: h\n", "outputs: h"],
    apps.prepared_on_gpu: ["3 runs of 2 dispatches; the manifest has 3", "padded.initial, raw"],
    apps.changing_float: ["inputs: x, alpha\ninfo: outputs"],
    apps.cache_by_kernel: ["dynamic: position (0 to 2)\n", "state: cache\n", "at most 2"],
    apps.cache_by_copy: ["dynamic: row (0 to 2)\n", "state: cache\n"],
    apps.cache_by_binding: ["dynamic: row (0 to 2)\n", "state: cache\n"],
    apps.unread_flag: ["the manifest has 2\n", "state: cache\n"],
    apps.indirect: ["inputs: x\n"],
    apps.overrides: ["inputs: x\n"],
    apps.uniform_from_kernel: ["inputs: x\ninfo: outputs"],
    apps.dynamic_offsets: ["inputs: x\n", "outputs: y"],
}


def assert_runs_alike(device, folder, app, turns=5):
    run, model = app(Host(device)), ManifestOnGpu(Host(device), folder)
    random = np.random.default_rng(11)
    for turn in range(turns):
        x = random.normal(size=N).astype(np.float32)
        known = {"x": x, "a": x, "alpha": 0.5 + turn, "position": turn, "row": turn}
        actual = model(**known, **({"w": x} if app is apps.arena else {}))
        for name, expected in run(x, turn).items():
            np.testing.assert_array_equal(actual[name][: len(expected)], expected, name)


def manifest_in(folder):
    return tomllib.loads((folder / "out/pipeline.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("app", FINDINGS, ids=lambda app: app.__name__)
def test_the_manifest_does_what_the_program_does(app, capture, device, tmp_path):
    said = capture(app)
    assert [text for text in FINDINGS[app] if text not in said] == [], said
    assert_runs_alike(device, tmp_path / "out", app)


def test_the_manifest_is_readable(capture, tmp_path):
    capture(apps.cache_by_kernel, dynamic={"position": 7})
    heading, x, position, y, rest = (tmp_path / "out/pipeline.toml").read_text().split("\n", 4)
    assert heading == "# Recorded by `nxpu capture` from 3 runs of 2 dispatches. It may be edited."
    assert position == "# input `position` held u32 0 in run 1; 1 in run 2"
    assert x.startswith("# input `x` held f32 ") and y.startswith("# output `y` held f32 ")
    assert rest == (
        'version = 1\noutputs = ["y"]\ninout = ["cache"]\ndynamic = { position = 7 }\n'
        'samples = "samples"\n\n'
        '[[step]]\nkernel = "kernels/main.wgsl"\ndispatch = [1, 1, 1]\n'
        'params = { position = "position" }\n'
        'bind = { a = { buffer = "x", size = 64 }, cache = { buffer = "cache", size = 2048 } }\n\n'
        '[[step]]\nkernel = "kernels/main_2.wgsl"\ndispatch = [1, 1, 1]\n'
        'params = { last = "position", pitch = 16 }\n'
        'bind = { a = { buffer = "cache", size = 2048 }, b = { buffer = "y", size = 64 } }\n'
    )
    files = sorted(str(p.relative_to(tmp_path / "out/samples")) for p in tmp_path.rglob("0*/*/*"))
    assert [name for name in files if "cache" in name] == ["0001/in/cache.bin"]


def test_one_run_needs_its_inputs_named(capture, device, tmp_path):
    with pytest.raises(Unsupported, match="one run") as refusal:
        capture(apps.plain, runs=1)
    assert "`x`, `w`" in refusal.value.diagnostic.help
    assert not (tmp_path / "out").exists()
    capture(apps.plain, runs=1, inputs=("x",))
    assert_runs_alike(device, tmp_path / "out", apps.plain)


def test_what_is_uploaded_again_is_an_input_unless_it_is_frozen(capture, device, tmp_path):
    assert "inputs: x, w\n" in capture(apps.fresh_buffers)
    assert "inputs: x\n" in capture(apps.fresh_buffers, constants=("w",))
    assert_runs_alike(device, tmp_path / "out", apps.fresh_buffers)


def test_flags_correct_what_was_inferred(capture, tmp_path):
    assert "inputs: x, w\n" in capture(apps.plain, inputs=("w",))
    assert not (tmp_path / "out/weights").exists()
    assert "the manifest has 1" in capture(apps.plain, outputs=("h",))
    said = capture(apps.cache_by_kernel, dynamic={"last": 9, "pitch": 20})
    assert "dynamic: position (0 to 9), pitch (0 to 20)" in said
    assert "state:" not in capture(apps.ping_pong, constants=("h",))

    capture(apps.changing_float, constants=("alpha",), runs=3)
    assert manifest_in(tmp_path)["step"][0]["params"]["alpha"] == 0.5
    assert [path.name for path in (tmp_path / "out/samples").iterdir()] == ["0001"]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"inputs": ("z",)}, "--input: the runs have no `z`"),
        ({"outputs": ("z",)}, "no run writes `z`"),
        ({"routine": 2}, "there is no routine 2"),
        ({"runs": (range(4, 5),)}, "there is no run 4"),
        ({"dynamic": {"position": 1}}, "`position` is 2 in the recording"),
    ],
)
def test_a_wrong_flag_is_refused(choices, message, record, tmp_path):
    with pytest.raises(BadInput, match=message):
        write_recording(record(apps.cache_by_kernel), tmp_path / "out", Choices(**choices))


def test_runs_and_routines_are_chosen(record, tmp_path):
    def two_jobs(host):
        first, second = apps.plain(host), apps.in_place(host)
        return lambda x, turn: (first if turn < 3 else second)(x, turn)

    trace = record(two_jobs, runs=5)
    said = write_recording(trace, tmp_path / "out", Choices(runs=(range(2, 9),)))
    assert said[0].message.startswith("recorded 2 runs of 2 dispatches")
    assert said[1].message == "left out 2 runs of 1 dispatch, which `--routine 2` chooses"
    write_recording(trace, tmp_path / "out", Choices(routine=2))
    assert manifest_in(tmp_path)["outputs"] == ["x"]
    assert len(list((tmp_path / "out/kernels").iterdir())) == 1


def test_runs_need_not_each_be_read_back(capture):
    def prompt_first(host):
        run, read = apps.cache_by_kernel(host), host.read

        def silent_at_first(x, turn):
            host.read = read if turn > 1 else lambda buffer: None
            run(x, turn)

        return silent_at_first

    assert "recorded 4 runs of 2 dispatches" in capture(prompt_first, runs=4)


def test_runs_of_different_sizes_are_refused(capture):
    def growing(host):
        x, y = host.empty("x", 4 * N), host.empty("y", 4 * N)

        def run(values, turn):
            host.write(x, values)
            host.run(apps.SINE, x, y, groups=(turn + 1,))
            host.read(y)

        return run

    with pytest.raises(Unsupported, match=r"workgroups \(1, 1, 1\) in the first run and \(2, 1, 1"):
        capture(growing)


def textured(host):
    usage = "TEXTURE_BINDING|COPY_DST"
    image = host.device.create_texture(
        size=(N, 1, 1), format="r32float", usage=usage, mip_level_count=2
    )
    sample = apps.kernel(
        "b[i] = textureLoad(image, vec2(i, 0u), 0).x;", "var image: texture_2d<f32>", "b!"
    )
    x, y = host.empty("x", N), host.empty("y", N)

    def run(values, turn):
        layout = {"bytes_per_row": BYTES}
        host.device.queue.write_texture({"texture": image}, values, layout, (N, 1, 1))
        host.run(sample, image.create_view(), x)
        host.run(apps.SINE, x, y)
        return {"y": host.read(y)}

    return run


def test_a_texture_with_mip_levels_is_named_and_can_be_cut_off(capture, device, tmp_path):
    with pytest.raises(Unsupported, match=r"`x` comes from the texture with several mip levels"):
        capture(textured)
    assert "warning: no run has both its inputs and an output" in capture(textured, inputs=("x",))
    assert_runs_alike(device, tmp_path / "out", textured, turns=1)


@pytest.mark.parametrize("access", ["read", "read_write"])
def test_a_render_pass_matters_only_if_it_feeds_a_kernel(access, capture):
    code = f"""
        @group(0) @binding(0) var<storage, {access}> shown: array<f32>;
        @vertex fn corner() -> @builtin(position) vec4f {{ return vec4f(0, 0, 0, 1); }}
        @fragment fn paint() -> @location(0) vec4f {{ return vec4f(shown[0]); }}"""

    def drawing(host):
        device, module = host.device, host.device.create_shader_module(code=code)
        fragment = {"module": module, "targets": [{"format": "rgba8unorm"}]}
        pipeline = device.create_render_pipeline(
            layout="auto", vertex={"module": module}, fragment=fragment
        )
        canvas = device.create_texture(size=(1, 1, 1), format="rgba8unorm", usage=0x10)
        target = {"view": canvas.create_view(), "load_op": "load", "store_op": "store"}
        x, y = host.empty("x", N), host.empty("y", N)
        entries = [{"binding": 0, "resource": {"buffer": x}}]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

        def run(values, turn):
            host.write(x, values)
            with host.encoder() as encoder:
                render = encoder.begin_render_pass(color_attachments=[target])
                render.set_pipeline(pipeline)
                render.set_bind_group(0, group)
                render.draw(3)
                render.end()
            host.run(apps.SINE, x, y)
            host.read(y)

        return run

    if access == "read":
        assert "not modelled, and not needed: a render pass" in capture(drawing)
    else:
        with pytest.raises(Unsupported, match="`x` comes from a render pass"):
            capture(drawing)


@pytest.mark.parametrize("label", ["../../up", "/abs/olute", "..\\up", 'a"\n[[step]]', "..", "NUL"])
def test_a_label_stays_a_name(label, capture, device, tmp_path):
    def labelled(host):
        w, x, y = host.upload(label, apps.weights(1)), host.empty("x", N), host.empty(label, N)
        create = host.device.create_shader_module
        host.pipelines[apps.MULTIPLY, None, "None"] = host.device.create_compute_pipeline(
            layout="auto", compute={"module": create(label=label, code=apps.MULTIPLY)}
        )

        def run(values, turn):
            host.write(x, values)
            host.run(apps.MULTIPLY, x, w, y)
            host.read(y)

        return run

    capture(labelled, runs=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "trace.nxtrace"]
    (step,) = manifest_in(tmp_path)["step"]
    assert [p.name for p in (tmp_path / "out/weights").iterdir()] == [f"{step['bind']['b']}.bin"]
    assert (tmp_path / "out" / step["kernel"]).parent == tmp_path / "out/kernels"
    assert step["bind"]["b"].upper() != "NUL"


def test_state_that_cannot_be_seen_is_named_by_a_flag(capture, device, tmp_path):
    """Nothing tells that the first kernel leaves the upper half of `h` as the last run had it."""

    def lagging(host):
        x, h, y = (host.empty(name, N) for name in "xhy")

        def run(values, turn):
            host.write(x, values)
            host.run(apps.LOWER_HALF, x, h)
            host.run(apps.SINE, h, y)
            host.run(apps.ADD, x, y, h)
            return {"y": host.read(y)}

        return run

    assert "state: h\n" in capture(lagging, state=("h",))
    assert_runs_alike(device, tmp_path / "out", lagging)
