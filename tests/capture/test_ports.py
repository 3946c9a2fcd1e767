"""A model's inputs and outputs: their sizes, shapes and names, and what the user is told."""

import numpy as np
import pytest

import nxpu
from grammar.diagnostics import BadInput
from tests.support import webgpu_apps as apps
from tests.support.command import Model, assert_close, floats
from tests.support.command import nxpu as command
from tests.support.webgpu_apps import N, kernel

X, W = floats(N), apps.weights(1)
VECTORS = "var<storage, read> a: array<vec4f>", "var<storage, read_write> b: array<vec4f>"
SUMS = kernel("b[i] = a[3u * i] + a[3u * i + 1u] + a[3u * i + 2u];", "a", "b!", threads=5)


def pooled(host):
    """15 values in and 5 out, in buffers of 64 that swap jobs, with transfers rounded to vec4s."""
    free = [host.empty("", 64) for _ in range(3)]

    def run(values, turn):
        first, second, third = (free[(turn + k) % 3] for k in range(3))
        host.write(first, np.append(values[:15], np.float32(0)))
        host.run(SUMS, first, second)
        host.run(kernel("b[i] = tanh(a[i]);", *VECTORS, threads=2), second, third)
        host.read(third, 0, 32)

    return run


def model_in(folder):
    return Model(nxpu.compile(folder / "out/pipeline.toml").model)


def test_a_pools_padding_reaches_neither_ports_nor_ops(capture, tmp_path):
    assert "state" not in capture(pooled)
    model = model_in(tmp_path)
    assert model.inputs["a"]["shape"].tolist() == [5, 3]
    assert_close(model(a=X[:15])["b"], np.tanh(X[:15].reshape(5, 3).sum(1)))
    assert [op for op in model.ops if op not in ("RESHAPE", "DELEGATE")] == ["SUM", "TANH"]


def test_a_shape_may_leave_out_the_zeros_of_a_rounded_upload(capture, tmp_path):
    def app(host):
        x, y = host.empty("x", N), host.empty("y", N)

        def run(values, turn):
            host.write(x, np.pad(values[:14], (0, 2)))
            host.run(kernel("b[i] = tanh(a[i]);", *VECTORS, threads=4), x, y)
            host.read(y, 0, 56)

        return run

    capture(app, shapes={"x": (2, 7)})
    assert_close(model_in(tmp_path)(x=X[:14])["y"], np.tanh(X[:14]))
    with pytest.raises(BadInput, match="`x` held 16 values of f32"):
        capture(app, shapes={"x": (13,)})


def test_one_command_records_names_shapes_and_compiles(record, tmp_path):
    flags = [
        "--name",
        "x=image",
        "--name",
        "y=scores",
        "--shape",
        "image=1,4,4",
        "--shape",
        "scores=2,8",
    ]
    trace, path = record(apps.plain), tmp_path / "net.tflite"
    said = command("capture", "-o", path, *flags, "--report", tmp_path / "r.json", trace).stderr
    first = np.fromfile(tmp_path / "net.recording/samples/0001/in/image.bin", "f4")
    assert f"input `image` held f32 {first[0]:.4g}, {first[1]:.4g}," in said
    assert "in 3 runs" in (tmp_path / "r.json").read_text()
    model = Model(path)
    assert model.inputs["image"]["shape"].tolist() == [1, 4, 4]
    assert model.outputs["scores"]["shape"].tolist() == [2, 8]
    assert_close(model(image=X)["scores"], np.sin(X * W))


def test_an_option_of_the_compile_needs_a_model(tmp_path):
    said = command("capture", "-o", tmp_path, "--precision", "f16", "--", "true", status=2).stderr
    assert "--precision is for a model" in said


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"names": {"z": "x"}}, "the runs have no `z`"),
        ({"names": {"x": "v", "y": "V"}}, "is taken"),
        ({"names": {"x": "../up"}}, "not fit to be a file's name"),
        ({"shapes": {"h": (16,)}}, "the model has no `h`"),
        ({"shapes": {"x": (17,)}}, "`x` held 16 values"),
        ({"shapes": {"x": ("rows", 4)}}, "expected a whole number"),
    ],
)
def test_a_wrong_name_or_shape_is_refused(choices, message, capture, tmp_path):
    with pytest.raises(BadInput, match=message):
        capture(apps.plain, **choices)
    assert not (tmp_path / "out").exists()


def test_a_manifest_renames_its_ports(capture, tmp_path):
    capture(apps.cache_by_kernel)
    manifest = tmp_path / "out/pipeline.toml"
    text = manifest.read_text()
    names = 'names = { x = "y", y = "total", cache = "rows", position = "at" }\nversion'
    manifest.write_text(text.replace("version", names))
    assert "in 3 runs" in command("compile", manifest, "-o", tmp_path).stderr
    model = Model(tmp_path / "output.tflite")
    rows = floats(*model.inputs["rows"]["shape"]).reshape(-1, N)
    assert_close(model(y=X, rows=rows, at=2)["total"], rows[0] + rows[1] + X)
    manifest.write_text(text.replace("version", 'names = { x = "y" }\nversion'))
    assert "something else is called `y`" in command("compile", manifest, status=1).stderr


def test_work_on_the_host_is_shown_with_its_place(capture):
    def app(host):
        x, h, ordered, y = (host.empty(name, N) for name in ("x", "h", "ordered", "y"))

        def run(values, turn):
            host.write(x, values)
            host.run(apps.SINE, x, h)
            host.write(ordered, np.sort(host.read(h)))
            host.run(apps.ADD, x, ordered, y)
            host.read(y)

        return run

    expected = (
        "between dispatches 1 ('main') and 2 ('main'): it reads `h` and then uploads `ordered`"
    )
    assert f"warning: the host computes {expected}" in capture(app)
    assert "warning" not in capture(apps.overwritten_after_copy)
