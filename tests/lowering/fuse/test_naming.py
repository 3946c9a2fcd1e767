import numpy as np
import pytest

from lowering.fuse import run_passes
from lowering.fuse.naming import classification, is_epilogue
from lowering.graph.ir import Quantization
from tests.support.planar import Planar


def normalized(s, x, centre=True):
    x = s.SUB(x, s.MEAN(x, [1], keep_dims=True)) if centre else x
    s.step()
    return s.MUL(x, s.RSQRT(s.ADD(s.MEAN(s.MUL(x, x), [1], keep_dims=True), 1e-5)))


def run_time_batch_norm(s, x):
    deviation = s.SQRT(s.ADD(s.x(4, 1), 1e-5))
    return s.ADD(s.MUL(s.DIV(s.SUB(x, s.x(4, 1)), deviation), s.x(4, 1)), s.x(4, 1))


def attention(s, heads, mask):
    scores = s.MUL(s.BATCH_MATMUL(s.x(heads, 5, 4), s.x(heads, 5, 4), adj_y=True), 0.5)
    scores = scores if mask is None else s.SELECT_V2(mask, scores, -1e30)
    return s.BATCH_MATMUL(s.SOFTMAX(scores), s.x(heads, 5, 4))


def packed_product(s):
    scales = Quantization(s.positive(3), np.zeros(3, np.int64))
    weights = s.DEQUANTIZE(s.constant(np.ones((3, 4)), scales, "int8"))
    return s.BATCH_MATMUL(s.x(2, 4), weights, adj_y=True)


def image(s):
    return s.x(1, 3, 4, 5)


NAMES = {
    "Add": lambda s: s.ADD(s.x(4), s.x(4)),
    "Mul+Add": lambda s: s.ADD(s.MUL(s.x(4), 2.0), s.x(4)),
    "Cast+Mul+Mul": lambda s: s.MUL(
        s.MUL(s.CAST(s.fed(np.int32([1, 2])), dtype="float32"), 2.0), s.x(2)
    ),
    "Softmax": lambda s: s.SOFTMAX(s.x(2, 3)),
    "TRANSPOSE": lambda s: s.TRANSPOSE(s.x(2, 3), [1, 0]),
    "RESHAPE": lambda s: s.x(2, 3),
    "GATHER": lambda s: s.GATHER(s.x(5, 3), s.MINIMUM(s.fed(np.int32([1, 7])), 4)),
    "BATCH_MATMUL": lambda s: s.BATCH_MATMUL(s.x(2, 3), s.TRANSPOSE(s.x(4, 3), [1, 0])),
    "FULLY_CONNECTED": lambda s: s.dense(s.x(2, 3), 4),
    "Gemm (fused)": lambda s: s.ADD(s.dense(s.x(1, 3), 4), s.x(4)),
    "Gemm+Relu": lambda s: s.flat("RELU", s.ADD(s.BATCH_MATMUL(s.x(2, 3), s.x(3, 4)), s.x(4))),
    "BATCH_MATMUL+Add": lambda s: s.ADD(s.BATCH_MATMUL(s.x(2, 3), s.x(3, 4)), s.x(2, 4)),
    "CONV_2D": lambda s: s.ADD(s.conv(image(s), 2), s.normal(2, 1, 1)),
    "Conv+BatchNorm (fused)": lambda s: s.batch_norm(s.conv(image(s), 2)),
    "Conv+BatchNorm+Relu": lambda s: s.flat("RELU", s.batch_norm(s.conv(image(s), 2))),
    "BatchNormalization": lambda s: run_time_batch_norm(s, s.x(4, 6)),
    "LayerNormalization": lambda s: s.ADD(s.MUL(normalized(s, s.x(3, 6)), s.x(6)), s.x(6)),
    "GroupNormalization": lambda s: s.MUL(s.RESHAPE(normalized(s, s.x(2, 6)), [4, 3]), s.x(4, 1)),
    "BatchNormalization (statistics from the input)": lambda s: s.MUL(
        normalized(s, s.x(4, 6)), s.x(4, 1)
    ),
    "Add+RMSNormalization": lambda s: s.MUL(
        normalized(s, s.ADD(s.x(3, 6), s.x(3, 6)), False), s.x(6)
    ),
    "Attention (1 head, no mask)": lambda s: attention(s, 1, None),
    "Attention (3 heads, causal mask)": lambda s: attention(s, 3, np.tri(5, dtype=bool)),
    "Attention (2 heads, masked)": lambda s: attention(s, 2, s.fed(np.ones(5, bool))),
    "DEQUANTIZE+FULLY_CONNECTED (int8 weights, per-channel scale)": packed_product,
    "4 x Conv, 4 x BatchNorm, 4 x Relu, 2 x Add": lambda s: s.block(s.block(image(s))),
}


@pytest.mark.parametrize("name", NAMES)
def test_classification(name):
    sketch = Planar()
    graph = sketch.done(NAMES[name](sketch))
    assert classification(*run_passes(graph)) == name


def mean(s, x):
    return s.MEAN(x, [1], keep_dims=True)


def centred(s, x):
    return s.SUB(x, mean(s, x))


SPREADS = {
    "squares": lambda s, x: mean(s, s.SQUARE(x)),
    "variance": lambda s, x: mean(s, s.SQUARE(centred(s, x))),
    "differences": lambda s, x: mean(s, s.SQUARED_DIFFERENCE(x, mean(s, x))),
    "moments": lambda s, x: s.SUB(mean(s, s.SQUARE(x)), s.SQUARE(mean(s, x))),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("is_centred", [True, False])
def test_a_norm_is_named_only_if_its_numerator_and_denominator_agree(spread, is_centred):
    s = Planar()
    x = s.x(3, 6)
    graph = s.done(s.DIV(centred(s, x) if is_centred else x, s.SQRT(SPREADS[spread](s, x))))
    name = classification(*run_passes(graph))
    if is_centred == (spread == "squares"):
        assert "Normalization" not in name and name.endswith("Sqrt+Div")
    else:
        assert name == ("LayerNormalization" if is_centred else "RMSNormalization")


@pytest.mark.parametrize(
    ("second", "fuses"),
    [
        (lambda s, x: s.flat("GELU", x), True),
        (lambda s, x: s.MUL(x, s.LOGISTIC(x)), True),
        (lambda s, x: s.ADD(x, s.x(6)), True),
        (run_time_batch_norm, True),
        (lambda s, x: s.ADD(x, s.x(4, 6)), False),
        (lambda s, x: s.MUL(x, 2.0), False),
        (lambda s, x: s.SOFTMAX(x), False),
        (lambda s, x: s.RELU(s.TRANSPOSE(x, [1, 0])), False),
        (normalized, False),
    ],
)
def test_which_neighbours_fuse(second, fuses):
    a, b = Planar(), Planar()
    product = a.dense(a.x(4, 3), 6)
    first = a.finish(a.inputs, {"x0": product})
    assert is_epilogue(first, b.done(second(b, b.x(4, 6)))) is fuses
