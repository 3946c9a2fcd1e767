"""Building small graphs, and running them in the interpreter."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from lowering.emit import serialize
from lowering.graph.builder import Builder
from lowering.graph.check import check
from lowering.graph.evaluate import evaluate
from lowering.runtimes.interpreter import Session

MASKED = 1e20


class Sketch(Builder):
    """A builder that names its inputs, draws values for them, and makes ops by attribute."""

    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.inputs = {}
        self.feeds = {}

    def __getattr__(self, kind):
        return lambda *operands, **options: self.op(kind, *operands, **options)

    def normal(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def positive(self, *shape):
        return self.random.uniform(0.5, 1.5, size=shape).astype(np.float32)

    def fed(self, array, quantization=None):
        key = f"x{len(self.inputs)}"
        self.feeds[key] = np.asarray(array)
        self.inputs[key] = self.input(array.shape, array.dtype.name, key, quantization)
        return self.inputs[key]

    def x(self, *shape):
        return self.fed(self.normal(*shape))

    def done(self, *outputs):
        return self.finish(self.inputs, {f"y{n}": tensor for n, tensor in enumerate(outputs)})


def interpret(model, feeds, xnnpack=True, signature=None):
    """The outputs of a graph, or of a model's bytes."""
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    content = model if isinstance(model, bytes) else serialize(model)
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    return interpreter.get_signature_runner(signature)(**feeds)


def kinds(graph):
    return [op.kind for op in graph.ops]


def assert_close(actual, expected, tolerance=2e-5):
    """The outputs hold the same elements: floats to `tolerance` of the largest, others exactly."""
    assert actual.keys() == expected.keys()
    for key, wanted in expected.items():
        assert actual[key].dtype == wanted.dtype
        if wanted.dtype.kind == "f":
            sizes = np.abs(wanted.astype(float))
            largest = sizes[sizes < MASKED].max(initial=0)
            np.testing.assert_allclose(
                actual[key].ravel(), wanted.ravel(), rtol=tolerance, atol=tolerance * largest
            )
        else:
            np.testing.assert_array_equal(actual[key].ravel(), wanted.ravel())


def assert_equivalent(before, after, feeds, tolerance=2e-5):
    """`after`, in the interpreter, gives what `before` gives in NumPy."""
    check(after)
    reshaped = {key: feeds[key].reshape(tensor.shape) for key, tensor in after.inputs.items()}
    assert_close(interpret(after, reshaped), evaluate(before, feeds), tolerance)


def run_once(model, feeds, signature=None, **options):
    with Session(model, **options) as session:
        return session.run(feeds, signature)
