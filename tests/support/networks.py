"""Float graphs that should become all-integer: one for each rule of the quantizer."""

import numpy as np

from tests.support.quantized import integers, network, normal, uniform, weights

ROWS = normal(6, 20, mean=0.5, deviation=2)
POSITIVE = uniform(6, 20, low=0.5, high=4)
IMAGE = normal(1, 8, 6, 4)
CAUSAL = np.tri(12, dtype=bool)
SCORES = normal(2, 12, 12, deviation=2)


def one(kind, *operands, draw=ROWS, **options):
    return network(lambda b, x: b.op(kind, x, *operands, **options), x=draw)


def two(kind, first=ROWS, second=POSITIVE, **options):
    return network(lambda b, x, z: b.op(kind, x, z, **options), x=first, z=second)


def residual_block(b, x):
    same = {"padding": "SAME", "fused_activation_function": "RELU"}
    stem = b.op("CONV_2D", x, weights(8, 3, 3, 4), weights(8), **same)
    padded = b.op("PADV2", stem, [[0, 0], [1, 1], [1, 1], [0, 0]], -np.inf)
    pooled = b.op("MAX_POOL_2D", padded, filter_height=3, filter_width=3, stride_h=2, stride_w=2)
    inner = b.op("DEPTHWISE_CONV_2D", pooled, weights(1, 3, 3, 8), weights(8), **same)
    joined = b.op("ADD", inner, pooled, fused_activation_function="RELU")
    return b.op("FULLY_CONNECTED", b.op("MEAN", joined, [1, 2]), weights(10, 8), weights(10))


def layer_norm(b, x):
    centred = b.op("SUB", x, b.op("MEAN", x, [x.rank - 1], keep_dims=True))
    variance = b.op("MEAN", b.op("SQUARE", centred), [x.rank - 1], keep_dims=True)
    scaled = b.op("MUL", centred, b.op("RSQRT", b.op("ADD", variance, 1e-5)))
    return b.op("ADD", b.op("MUL", scaled, 1 + weights(x.shape[-1])), weights(x.shape[-1]))


def attention(b, q, k, v):
    masked = b.op("ADD", b.op("BATCH_MATMUL", q, k, adj_y=True), mask(-1e30))
    return b.op("BATCH_MATMUL", b.op("SOFTMAX", b.op("MUL", masked, 0.35)), v)


def mask(fill):
    return np.where(CAUSAL, 0, fill).astype(np.float32)


def masked_softmax(masking, **draws):
    return network(lambda b, *xs: b.op("SOFTMAX", masking(b, *xs)), x=SCORES, **draws)


def shorter_than(b, x, length):
    return b.op("SELECT_V2", b.op("LESS", np.arange(12, dtype=np.int32), length), x, -1e30)


def step(b, x, threshold):
    """Zero at the threshold, so that a comparison that is one step off costs little."""
    return b.op("SELECT_V2", b.op("GREATER", x, threshold), b.op("SUB", x, threshold), 0.0)


def from_integers(b, x):
    return b.op("MUL", b.op("CAST", b.op("TRANSPOSE", x, [1, 0]), dtype="float32"), 0.01)


def in_half(b, x):
    return b.op("CAST", b.op("GELU", b.op("CAST", x, dtype="float32")), dtype="float16")


def joined(b, x):
    parts = b.op("LOGISTIC", x), b.op("MUL", x, 0.3), weights(6, 2)
    return {"y": b.op("CONCATENATION", *parts, axis=1), "gate": parts[0], "copy": x}


# Every op of these is also on Vela's list for the smallest Ethos-U.
ON_EVERY_ETHOS = {
    **{kind: one(kind) for kind in ("ABS", "NEG", "SQUARE", "GELU", "ELU", "HARD_SWISH")},
    **{kind: one(kind) for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")},
    **{kind: one(kind) for kind in ("LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX")},
    **{kind: one(kind, draw=POSITIVE) for kind in ("EXP", "LOG", "RSQRT")},
    **{kind: two(kind) for kind in ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "SQUARED_DIFFERENCE")},
    **{kind: one(kind, [1]) for kind in ("SUM", "MEAN", "REDUCE_MAX")},
    "root near zero": network(lambda b, x: b.op("SQRT", b.op("RELU", x)), x=ROWS),
    "softplus": network(lambda b, x: b.op("LOG", b.op("ADD", b.op("EXP", x), 1.0)), x=ROWS),
    "leaky": one("LEAKY_RELU", alpha=0.15),
    "prelu": one("PRELU", weights(20)),
    "cube": one("POW", 3.0, draw=uniform(6, 20, low=-2, high=2)),
    "gamma": one("POW", 0.45, draw=uniform(6, 20, low=0, high=1)),
    "varying power": two("POW", POSITIVE, uniform(6, 20, low=-1, high=1)),
    "negative divisor": two("DIV", second=uniform(6, 1, low=-3, high=-1)),
    "constant divisor": one("DIV", 1 + weights(20, deviation=0.1)),
    "broadcast": one("BROADCAST_TO", [3, 6, 20]),
    "cumsum": one("CUMSUM", 0, exclusive=True, reverse=True),
    "batched mean": one("MEAN", [1, 2], draw=normal(3, 4, 5, 6, mean=1)),
    "mean of depth": one("MEAN", [3], draw=IMAGE, keep_dims=True),
    "depth to space": one("DEPTH_TO_SPACE", draw=normal(2, 3, 5, 8), block_size=2),
    "space to depth": one("SPACE_TO_DEPTH", draw=IMAGE, block_size=2),
    "average pool": one("AVERAGE_POOL_2D", draw=IMAGE, filter_height=2, filter_width=2),
    "pad with seven": one("PADV2", [[1, 0], [0, 2]], 7.0, draw=POSITIVE),
    "constant matmul": one("BATCH_MATMUL", weights(2, 12, 5), draw=SCORES),
    "run-time weights": two("FULLY_CONNECTED", second=normal(7, 20, mean=0.5)),
    "run-time bias": network(
        lambda b, x, z: b.op("FULLY_CONNECTED", x, weights(7, 20), z), x=ROWS, z=normal(7)
    ),
    "transposed conv": network(
        lambda b, x: b.op(
            "TRANSPOSE_CONV",
            *([1, 16, 12, 3], weights(3, 2, 2, 4), x, weights(3)),
            stride_h=2,
            stride_w=2,
        ),
        x=IMAGE,
    ),
    "grouped conv": one("CONV_2D", weights(6, 3, 3, 2), weights(6), draw=IMAGE),
    "residual block": network(residual_block, x=IMAGE),
    "layer norm": network(layer_norm, x=normal(2, 5, 48, mean=1, deviation=3)),
    "attention": network(attention, q=normal(2, 12, 8), k=normal(2, 12, 8), v=normal(2, 12, 8)),
    "long flat softmax": one("SOFTMAX", draw=uniform(2, 700, low=-1, high=1)),
    "mask of -1e9": masked_softmax(lambda b, x: b.op("ADD", x, mask(-1e9))),
    "mask of -inf": masked_softmax(lambda b, x: b.op("ADD", x, mask(-np.inf))),
    "mask as input": masked_softmax(lambda b, x, m: b.op("ADD", x, m), m=lambda _: mask(-np.inf)),
    "selected mask": masked_softmax(lambda b, x: b.op("SELECT_V2", CAUSAL, x, -3e38)),
    "selected fill": network(lambda b, x: b.op("SELECT_V2", CAUSAL, 1.5, x), x=SCORES),
    "f16 buffers": network(in_half, x=lambda random: ROWS(random).astype(np.float16)),
    "pixels": network(from_integers, x=integers(6, 20, high=256, dtype=np.uint8)),
    "joined scales": network(joined, x=ROWS),
}

NETWORKS = ON_EVERY_ETHOS | {
    "mask by length": masked_softmax(shorter_than, length=integers(1, low=1, high=13)),
    "small comparison": network(lambda b, x: step(b, x, 1e-4), x=normal(6, 20, deviation=1e-3)),
    "large comparison": network(lambda b, x: step(b, x, 100.0), x=normal(6, 20, deviation=1e3)),
    "counts": network(from_integers, x=integers(6, 20, low=-500, high=3000)),
    "unsigned words": network(from_integers, x=integers(6, 20, high=2**32, dtype=np.uint32)),
    "flags": network(from_integers, x=integers(6, 20, high=2, dtype=bool)),
    "embedding": network(lambda b, x: b.op("GATHER", weights(50, 8), x), x=integers(2, high=50)),
    "run-time filter": network(
        lambda b, x, z: b.op("CONV_2D", x, z, weights(5)), x=IMAGE, z=normal(5, 3, 3, 4, mean=0.3)
    ),
    "bilinear": one("RESIZE_BILINEAR", [16, 12], draw=IMAGE, half_pixel_centers=True),
}
