"""Runs that differ in a length are one routine, and one model."""

import struct

import numpy as np
import pytest

import nxpu
from grammar.diagnostics import BadInput, CompileError
from lowering.recording.inference.choices import Choices
from nxpu_cli.capture.recording import write_recording
from tests.support.command import Model, assert_close, floats
from tests.support.command import nxpu as command
from tests.support.references import softmax
from tests.support.webgpu_apps import APPEND, kernel
from tests.support.webgpu_host import Host, recording

WIDTH, HEADS = 3, 2
GAIN = floats(WIDTH)
SIZES = "var<uniform> n: vec2u"  # the rows, and the invocations


def guarded(body, *buffers):
    return kernel(f"if (i >= n.y) {{ return; }} {body}", SIZES, *buffers, threads=4)


SCALE = guarded("b[i] = a[i] * w[i % 3u];", "a", "w", "b!")
SCORES = guarded(
    "var s = 0.0; for (var k = 0u; k < 3u; k++) { s += a[i / n.x * 3u + k] * a[i % n.x * 3u + k]; }"
    "b[i] = s;",
    *("a", "b!"),
)
SOFTMAX = guarded(
    "var s = 0.0; for (var k = 0u; k < n.x; k++) { s += exp(a[i / n.x * n.x + k]); }"
    "b[i] = exp(a[i]) / s;",
    *("a", "b!"),
)
MIX = guarded(
    "var s = 0.0; for (var k = 0u; k < n.x; k++) { s += a[i / 3u * n.x + k] * v[k * 3u + i % 3u]; }"
    "b[i] = s;",
    *("a", "v", "b!"),
)
GROW = guarded(
    "let head = i / (3u * n.x); let at = i % (3u * n.x); let old = 3u * (n.x - 1u);"
    "if (at < old) { b[i] = past[head * old + at]; } else { b[i] = a[head * 3u + at - old]; }",
    *("past", "a", "b!"),
)
LARGEST = guarded(
    "var s = -1e30;"
    "for (var k = 0u; k < n.x; k++) { s = max(s, a[(i / 3u * n.x + k) * 3u + i % 3u]); }"
    "b[i] = s;",
    *("a", "b!"),
)


class Framework(Host):
    """Each result gets a new buffer, with room to spare."""

    def call(self, code, rows, count, *operands):
        result = self.empty("", 2 ** (count - 1).bit_length())
        self.run(code, self.uniform("2I", rows, count), *operands, result, groups=(-(-count // 4),))
        return result


def encoder(host, lengths, scale=SCALE):
    gain = host.upload("w", GAIN)
    for rows in lengths:
        # As frameworks do, it has another kernel for some sizes.
        code = scale.replace("a[i] * w[i % 3u]", "w[i % 3u] * a[i]") if rows % 2 else scale
        x = host.call(code, rows, rows * WIDTH, host.upload("x", floats(rows, WIDTH)), gain)
        weights = host.call(SOFTMAX, rows, rows**2, host.call(SCORES, rows, rows**2, x))
        host.read(host.call(MIX, rows, rows * WIDTH, weights, x), 0, 4 * rows * WIDTH)


def decoder(host, through_host):
    """The prompt's two rows come from a kernel of their own."""
    gain = host.upload("w", GAIN)
    cache = host.call(SCALE, 2, 12, host.upload("prompt", floats(HEADS, 2, WIDTH)), gain)
    host.read(cache, 0, 4)
    for rows in range(3, 8):
        if through_host:
            cache = host.upload("", host.read(cache, 0, 24 * (rows - 1)))
        new = host.upload("x", floats(HEADS, WIDTH, seed=rows))
        cache = host.call(GROW, rows, HEADS * rows * WIDTH, cache, new)
        host.read(host.call(LARGEST, rows, HEADS * WIDTH, cache), 0, 24)
    if through_host:
        host.read(cache, 0, 24 * 7)


@pytest.fixture
def capture(device, tmp_path):
    def capture(app, *arguments, **choices):
        with recording(tmp_path) as trace:
            app(Framework(device), *arguments)
        said = write_recording(trace, tmp_path / "out", Choices(**choices))
        return "\n".join(each.message for each in said)

    return capture


def model_in(folder, **flags):
    return Model(nxpu.compile(folder / "out/pipeline.toml", **flags).model)


def test_sequences_of_several_lengths_make_one_model(capture, tmp_path):
    said = capture(encoder, (5, 9, 2), names={"b": "y", "length": "rows"})
    assert "recorded 3 runs" in said and "dynamic: rows (0 to 9)" in said
    manifest, path = tmp_path / "out/pipeline.toml", tmp_path / "m.tflite"
    assert 'shapes = { x = ["rows", 3] }' in manifest.read_text()
    command("compile", manifest, "-o", path)
    for rows in (1, 4, 8):
        x = np.full((9, WIDTH), np.nan, "f4")
        x[:rows] = floats(rows, WIDTH, seed=3)
        scaled = x[:rows] * GAIN
        expected = np.pad(softmax(scaled @ scaled.T) @ scaled, [(0, 9 - rows), (0, 0)])
        assert_close(Model(path)(x=x, rows=rows)["y"], expected)

    assert "in 3 runs" in command("verify", manifest, path).stderr
    np.save(tmp_path / "x.npy", x)
    too_long = command("run", path, "-i", f"x={tmp_path / 'x.npy'}", "-i", "rows=10", status=1)
    assert "rows" in too_long.stderr and "9" in too_long.stderr
    with pytest.raises(BadInput, match="the steps are for a `rows` of 9"):
        model_in(tmp_path, dynamic={"rows": 20})
    manifest.write_text(manifest.read_text().replace("rows = 9", "rows = 20"))
    with pytest.raises(BadInput, match="no step reads the last row"):
        model_in(tmp_path)


@pytest.mark.parametrize("through_host", [False, True])
def test_a_cache_that_grows_is_state(through_host, capture, tmp_path):
    said = capture(decoder, through_host)
    assert "dynamic: length (0 to 6)\nstate: past\n" in said
    model, rows = model_in(tmp_path), floats(HEADS, 7, WIDTH)
    assert "DYNAMIC_UPDATE_SLICE" in model.ops
    cache = np.full(rows.shape, np.nan)
    for length in range(7):
        results = model(past=cache, x=rows[:, length], length=length)
        cache = results.pop("past")
        assert_close(*results.values(), rows[:, : length + 1].max(1))


def test_a_dynamic_value_that_follows_the_length_is_no_input(capture, tmp_path):
    lookup = guarded("b[i] = a[i] + table[n.x * 3u + i];", "a", "table", "b!")
    table, x = floats(12, WIDTH), floats(9, WIDTH)

    def app(host):
        rows_of = host.upload("table", table)
        for rows in (5, 9, 2):
            given = host.upload("x", floats(rows, WIDTH))
            last = host.call(LARGEST, rows, WIDTH, given)
            host.read(host.call(lookup, rows + 1, WIDTH, last, rows_of), 0, 4 * WIDTH)

    capture(app)
    assert '"length + 1"' in (tmp_path / "out/pipeline.toml").read_text()
    assert_close(model_in(tmp_path)(x=x, length=7)["b"], x[:7].max(0) + table[8])


def test_a_constant_that_follows_the_length_is_not_frozen_silently(capture, tmp_path):
    capture(encoder, (5, 9, 2), SCALE.replace("3u];", "3u] / f32(n.x);"))
    with pytest.raises(CompileError, match="differs from the recorded program: in run 0001"):
        model_in(tmp_path)


def test_rows_that_are_taken_in_pairs_need_a_run_of_odd_length(capture, tmp_path):
    pairs = guarded("b[i] = a[i / 3u * 6u + i % 3u] + a[i / 3u * 6u + i % 3u + 3u];", "a", "b!")

    def app(host):
        for rows in (4, 10, 6):
            x = host.upload("x", floats(rows, WIDTH))
            x = host.call(MIX, rows, rows * WIDTH, host.call(SCORES, rows, rows**2, x), x)
            host.read(host.call(pairs, rows, rows // 2 * WIDTH, x), 0, rows // 2 * 12)

    capture(app)
    with pytest.raises(BadInput, match="do not show what the program does at every `length`"):
        model_in(tmp_path)


def test_each_length_may_be_a_routine_of_its_own(capture):
    said = capture(encoder, (5, 5, 9, 9, 9), constants=("length",))
    assert "recorded 3 runs" in said and "left out 2 runs" in said and "dynamic" not in said


def test_the_limit_is_that_of_the_longest_run(capture):
    with pytest.raises(BadInput, match="the longest run, 9"):
        capture(encoder, (5, 9), dynamic={"length": 12})
    assert "length (0 to 5)" in capture(encoder, (5, 2, 9), runs=(range(1, 3),))


def test_a_dispatch_may_grow_with_a_position(capture, tmp_path):
    firsts = kernel(
        "if (i <= last) { b[i] = a[i * 16u]; } ", "var<uniform> last: u32", "a", "b!", threads=2
    )

    def app(host):
        x, cache, y = host.empty("x", 16), host.empty("cache", 128), host.empty("y", 8)
        for position in range(6):
            host.write(x, floats(16, seed=position))
            host.run(APPEND, host.uniform("I", position), x, cache)
            given = host.upload("", struct.pack("I", position), "UNIFORM")
            host.run(firsts, given, cache, y, groups=(position // 2 + 1,))
            host.read(y)

    assert "recorded 6 runs" in capture(app, dynamic={"position": 7})
    cache, x = floats(8, 16), floats(16)
    results = model_in(tmp_path)(x=x, cache=cache, position=7, y=np.zeros(8))
    assert_close(results["y"], [*cache[:7, 0], x[0]])
