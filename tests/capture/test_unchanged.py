"""What a recording never saw change may still change."""

import struct

import numpy as np
import pytest

import nxpu
from grammar.diagnostics import Unsupported
from tests.support.command import Model, assert_close, floats
from tests.support.webgpu_apps import LOWER_HALF, N, kernel
from tests.support.webgpu_host import STORAGE, UNIFORM

X = floats(N)
PICK = "struct P { which: u32, width: u32, gain: f32 }\n" + kernel(
    "if (i < p.width) { b[i] = p.gain * a[p.which * p.width + i]; }",
    *("var<uniform> p: P", "a", "b!"),
)
MASK = kernel(
    "if (keep[i] != 0u) { b[i] = a[i]; } else { b[i] = 0.0; }",
    *("var<storage, read> keep: array<u32, 16>", "a", "b!"),
)
PREFIX = kernel(
    "if (i <= last) { b[i] = 2.0 * a[i]; }", "var<uniform> last: u32", "a", "b!", threads=4
)


def sending(code, label, data, usage, again=True):
    """An app that sends `data(turn)` before each run, or only before the first."""

    def app(host):
        x, y = host.empty("x", N), host.empty("y", N)
        given = host.empty(label, len(data(0)) // 4, usage)

        def run(values, turn):
            host.write(x, values)
            if again or not turn:
                host.write(given, data(turn))
            host.run(code, given, x, y)
            return {"y": host.read(y)}

        return run

    return app


def model_of(folder, **flags):
    return Model(nxpu.compile(folder / "out/pipeline.toml", **flags).model)


def test_a_uniform_that_picks_from_an_input_is_an_input(capture, tmp_path):
    def app(again):
        return sending(PICK, "p", lambda _: struct.pack("2If", 1, 4, 3), UNIFORM, again)

    assert "dynamic: which (0 to 3)\n" in capture(app(True))
    assert_close(model_of(tmp_path)(x=X, which=3)["y"][:4], 3 * X[12:])
    for said in capture(app(True), constants=("which",)), capture(app(False)):
        assert "dynamic" not in said
        assert_close(model_of(tmp_path)(x=X)["y"][:4], 3 * X[4:8])


@pytest.mark.parametrize("code", [MASK, MASK.replace("u32, 16", "u32")], ids=["fixed", "open"])
def test_a_mask_that_is_sent_again_is_an_input(capture, tmp_path, code):
    app, keep = sending(code, "keep", lambda _: np.ones(N, "u4").tobytes(), STORAGE), X > 0
    capture(app)
    assert_close(model_of(tmp_path)(x=X, keep=keep)["y"], X * keep)
    capture(app, constants=("keep",))
    assert_close(model_of(tmp_path)(x=X)["y"], X)


def test_workgroup_counts_are_extended_to_a_dynamic_limit(capture, tmp_path):
    capture(sending(PREFIX, "last", lambda turn: struct.pack("I", turn), UNIFORM))
    model = model_of(tmp_path, dynamic={"last": N - 1})
    assert_close(model(x=X, last=13, y=np.zeros(N))["y"][:14], 2 * X[:14])


def test_workgroup_counts_that_follow_from_an_input_are_refused(capture):
    code = kernel(
        "counts[i] = select(1u, 1u + u32(abs(a[0]) < 99.0), i == 0u);",
        *("a", "var<storage, read_write> counts: array<u32>"),
        threads=3,
    )

    def app(host):
        x, y, counts = (host.empty(name, N) for name in ("x", "y", "counts"))

        def run(values, turn):
            host.write(x, values)
            host.run(code, x, counts)
            host.run(LOWER_HALF, x, y, indirect=counts)
            return {"y": host.read(y)}

        return run

    with pytest.raises(Unsupported, match="computes the workgroup counts of 'main' from `x`"):
        capture(app)
    assert "outputs: y" in capture(app, constants=("main",))
