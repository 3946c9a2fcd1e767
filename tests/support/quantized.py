"""Small float graphs, and their quantized models run against NumPy on unseen samples."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from grammar.diagnostics import Span
from lowering.emit import serialize
from lowering.graph.builder import Builder
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph
from lowering.quantize.settings import Settings
from lowering.quantize.stage import quantize

SPAN = Span("kernel.wgsl", 7, 3)


def normal(*shape, mean=0.0, deviation=1.0):
    return lambda random: random.normal(mean, deviation, shape).astype(np.float32)


def uniform(*shape, low, high):
    return lambda random: random.uniform(low, high, shape).astype(np.float32)


def integers(*shape, low=0, high, dtype=np.int32):
    return lambda random: random.integers(low, high, shape).astype(dtype)


def weights(*shape, deviation=0.3):
    return normal(*shape, deviation=deviation)(np.random.default_rng(shape))


@dataclass
class Network:
    graph: Graph
    draws: dict

    def samples(self, count, seed=0):
        random = np.random.default_rng(seed)
        return {k: np.stack([draw(random) for _ in range(count)]) for k, draw in self.draws.items()}

    def quantized(self, precision="int8", count=24, step_names=(), **settings):
        settings.setdefault("calibration", self.samples(count))
        return quantize(self.graph, Settings(precision, **settings), step_names=step_names)

    def decibels(self, graph, xnnpack=True):
        """The worst output's signal-to-noise ratio, on samples that calibration did not see."""
        samples = self.samples(4, seed=1)
        rows = [{key: array[n] for key, array in samples.items()} for n in range(4)]
        run = host(graph, xnnpack)
        actual = [run(**row) for row in rows]
        expected = [evaluate(self.graph, row) for row in rows]
        return min(
            signal_to_noise([each[key] for each in expected], [each[key] for each in actual])
            for key in graph.outputs
        )

    def worst_decibels(self, graph):
        return min(self.decibels(graph, xnnpack) for xnnpack in (True, False))


def network(build, **draws):
    """`build(builder, *inputs)` returns the output, or a dict of them."""
    builder = Builder()
    builder.spans = (SPAN,)
    examples = {key: np.asarray(draw(np.random.default_rng(0))) for key, draw in draws.items()}
    inputs = {key: builder.input(x.shape, x.dtype.name) for key, x in examples.items()}
    outputs = build(builder, *inputs.values())
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    return Network(builder.finish(inputs, outputs), draws)


def host(graph, xnnpack=True):
    """What a host program does with the model: quantize the inputs, run, dequantize the outputs."""
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    model = graph if isinstance(graph, bytes) else serialize(graph)
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
    runner = interpreter.get_signature_runner()

    def run(**feeds):
        stored = {}
        for key, port in runner.get_input_details().items():
            values, (scale, zero_point) = np.asarray(feeds[key]), port["quantization"]
            if values.dtype.kind == "f" and scale:
                limits = np.iinfo(port["dtype"])
                steps = np.round(values.astype(np.float64) / scale) + zero_point
                values = np.clip(steps, limits.min, limits.max)
            stored[key] = np.asarray(values).astype(port["dtype"]).reshape(port["shape"])
        results = runner(**stored)
        grids = {key: port["quantization"] for key, port in runner.get_output_details().items()}
        return {
            key: (results[key].astype(np.float64) - zero_point) * (scale or 1)
            for key, (scale, zero_point) in grids.items()
        }

    return run


def signal_to_noise(expected, actual):
    expected, actual = (np.asarray(each, np.float64).ravel() for each in (expected, actual))
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - actual) ** 2), 1e-300))


def float_tensors(graph):
    return [tensor for tensor in graph.tensors() if tensor.dtype.startswith("float")]


def warnings_of(result):
    return [each.message for each in result.diagnostics if each.level == "warning"]
