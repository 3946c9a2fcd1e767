"""Each op for several tokens at once gives what it gives each alone."""

import numpy as np
import pytest

from lowering.graph.builder import Builder
from lowering.graph.check import check
from lowering.graph.evaluate import evaluate
from lowering.language.batching import Batch
from tests.support.quantized import weights

COUNT = 5
CASES = {
    "broadcast": lambda b, x, i: b.op(
        "MUL", b.op("SUM", x, [-1], keep_dims=True), weights(2, 1, 4)
    ),
    "one shape": lambda b, x, i: b.op("ATAN2", x, weights(3, 4)),
    "concatenation": lambda b, x, i: b.op("CONCATENATION", x, weights(3, 2), axis=-1),
    "transpose": lambda b, x, i: b.op("TRANSPOSE", x, [1, 0]),
    "pad": lambda b, x, i: b.op("PAD", x, [[1, 0], [0, 2]]),
    "strided": lambda b, x, i: b.op("STRIDED_SLICE", x, [1, 1], [0, 4], [1, 2], end_mask=1),
    "reverse": lambda b, x, i: b.op("REVERSE_V2", x, [1]),
    "cumsum": lambda b, x, i: b.op("CUMSUM", x, np.int32(0)),
    "repeat": lambda b, x, i: b.op("BROADCAST_TO", x, [2, 3, 4]),
    "argmax": lambda b, x, i: b.op("ARG_MAX", x, np.int32(0)),
    "top": lambda b, x, i: b.ops("TOPK_V2", x, np.int32(2))[1],
    "columns of a table": lambda b, x, i: b.op("GATHER", weights(6, 3, 2), i, axis=1),
    "own rows": lambda b, x, i: b.op("GATHER", x, i, axis=1),
    "fixed rows": lambda b, x, i: b.op("GATHER", x, [2, 0]),
    "product": lambda b, x, i: b.op("BATCH_MATMUL", weights(2, 5, 3), x),
    "chosen weights": lambda b, x, i: b.op("FULLY_CONNECTED", x, b.op("EXP", x)),
}


@pytest.mark.parametrize("name", CASES)
def test_tokens_do_not_mix(name):
    b, out, random = Builder(), Builder(), np.random.default_rng(0)
    ports = {"x": b.input([3, 4]), "i": b.input([1], "int32")}
    step = b.finish(ports, {"y": CASES[name](b, *ports.values())})
    wide = {key: out.input([COUNT, *port.shape], port.dtype) for key, port in ports.items()}
    batch = Batch(out, COUNT, {ports[key]: wide[key] for key in ports})
    for op in step.ops:
        batch.add(op)
    check(graph := out.finish(wide, {"y": batch.rows(step.outputs["y"])}))
    xs, picks = random.normal(size=(COUNT, 3, 4)), random.integers(3, size=(COUNT, 1))
    alone = [evaluate(step, {"x": x, "i": i})["y"] for x, i in zip(xs, picks, strict=True)]
    np.testing.assert_allclose(evaluate(graph, {"x": xs, "i": picks})["y"], alone, atol=1e-5)
