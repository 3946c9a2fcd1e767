"""Each example, compiled by the command in its first line and compared with NumPy."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.command import floats
from tests.support.references import assert_matches, gelu, softmax

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "examples").glob("*.wgsl"))


@pytest.fixture
def example(work):
    def compiled(name, *flags):
        path = ROOT / "examples" / f"{name}.wgsl"
        comment, program, *words = shlex.split(path.read_text().splitlines()[0])
        assert (comment, program) == ("//", "nxpu")
        work.write(path.relative_to(ROOT), path.read_text())
        output = work.nxpu([*words, *flags]).output
        assert "verified" in output and "assumed" not in output
        return work.model()

    return compiled


def arithmetic(model):
    return [op for op in model.ops if op not in ("RESHAPE", "TRANSPOSE")]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_is_listed_and_tested(path):
    assert f"]({path.name})" in (path.parent / "README.md").read_text()
    assert f'"{path.stem}"' in Path(__file__).read_text()


PRODUCTS = [("matmul", 64, 256, 128), ("matmul_tiled", 50, 70, 37)]


@pytest.mark.parametrize(("name", "m", "n", "k"), PRODUCTS)
def test_matmul(example, name, m, n, k):
    model, a, b = example(name), floats(m, k), floats(k, n)
    assert model.ops == ["BATCH_MATMUL"]
    assert_matches(model(a=a, b=b)["c"], a @ b)


@pytest.mark.parametrize(("name", "m", "n", "k"), PRODUCTS)
def test_matmul_with_weights(example, work, name, m, n, k):
    a, b = floats(m, k), floats(k, n)
    work.write("b.bin", b.tobytes())
    model = example(name, "--weights", "b.bin")
    assert model.ops == ["FULLY_CONNECTED"]
    assert_matches(model(a=a)["c"], a @ b)


def test_matvec_int8(example, work):
    x, scales = floats(64), floats(48)
    weights = np.random.default_rng(0).integers(-128, 128, (48, 64), np.int8)
    expected = weights @ x * scales
    model = example("matvec_int8")
    assert arithmetic(model) == ["CAST", "BATCH_MATMUL", "MUL"]
    assert_matches(model(x=x, weights=weights, scales=scales)["y"], expected)

    work.write("baked/weights.bin", weights.tobytes())
    work.write("baked/scales.bin", scales.tobytes())
    assert_matches(example("matvec_int8", "--weights", "baked")(x=x)["y"], expected)
    assert len(work.read()) < 2 * weights.size


def test_conv2d(example):
    image, filters, bias = floats(32, 24, 3), floats(16, 3, 3, 3), floats(16)
    windows = sliding_window_view(np.pad(image, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
    expected = np.maximum(np.einsum("hwcyx,oyxc->hwo", windows, filters) + bias, 0)
    model = example("conv2d")
    assert model.ops == ["CONV_2D"]
    assert_matches(model(image=image, filters=filters, bias=bias)["features"], expected)


def test_max_pool(example):
    model, image = example("max_pool"), floats(12, 20, 6)
    assert model.ops == ["MAX_POOL_2D"]
    assert_matches(model(image=image)["pooled"], image.reshape(6, 2, 10, 2, 6).max((1, 3)))


def test_gelu(example):
    model, x = example("gelu"), 3 * floats(1000)
    assert model.ops == ["GELU"]
    assert_matches(model(x=x)["y"], gelu(x))


def test_softmax_tree(example):
    model, logits = example("softmax_tree"), floats(8, 1000)
    assert model.ops == ["SOFTMAX"]
    assert_matches(model(logits=logits)["probabilities"], softmax(logits))


def test_rms_norm_subgroup(example):
    model, x, gain = example("rms_norm_subgroup"), floats(6, 384), floats(384)
    assert arithmetic(model) == ["MUL", "MEAN", "ADD", "RSQRT", "MUL", "MUL"]
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain
    assert_matches(model(x=x, gain=gain)["y"], expected)


def test_prefix_sum(example):
    model, x = example("prefix_sum"), floats(5, 128)
    assert model.ops == ["CUMSUM"]
    assert_matches(model(x=x)["sums"], x.cumsum(1))


def test_embedding(example):
    model, table, tokens = example("embedding"), floats(100, 32), [0, 99, 7, 7, 3, 50, 1, 2, 98, 4]
    assert model.ops == ["GATHER"]
    assert_matches(model(tokens=tokens, table=table)["vectors"], table[tokens])


def test_attention_decode(example):
    model = example("attention_decode")
    assert [op for op in model.ops if op in ("BATCH_MATMUL", "SOFTMAX", "WHILE")] == [
        "BATCH_MATMUL",
        "SOFTMAX",
        "BATCH_MATMUL",
    ]
    query, keys, values = floats(4, 16), floats(48, 4, 16), floats(48, 4, 16, seed=1)
    for length in (1, 17, 48):
        weights = softmax(np.einsum("hd,thd->ht", query, keys[:length]) / 4)
        attended = model(query=query, keys=keys, values=values, length=length)["attended"]
        assert_matches(attended, np.einsum("ht,thd->hd", weights, values[:length]))


def test_moving_average(example):
    model, signal = example("moving_average"), floats(40, 6)
    assert "WHILE" not in model.ops
    averages = [np.zeros(6)]
    for sample in signal:
        averages.append(0.1 * sample + 0.9 * averages[-1])
    assert_matches(model(signal=signal, decay=0.9)["smoothed"], averages[1:])
