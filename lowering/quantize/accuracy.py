"""Runs the final bytes beside the float model, and says how far apart they are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from grammar.diagnostics import CompileError, Diagnostic, Span
from lowering.emit import serialize
from lowering.graph.ir import Graph, Op, Tensor
from lowering.quantize.float_model import in_parts
from lowering.quantize.grid import HUGE, Grid, is_real
from lowering.quantize.observing.samples import Feeds, random_samples
from lowering.quantize.observing.statistics import trace
from lowering.quantize.stage import Quantized
from lowering.runtimes.interpreter import Loaded, Model, Session, opened

MOST_SAMPLES = 32
RANDOM_SAMPLES = 4
# Stands for "no noise at all", since JSON has no infinity.
EXACT_DECIBELS = 200.0
# Below this, the noise is over a tenth of the signal.
GROSS_LOSS_DECIBELS = 20.0


@dataclass(frozen=True, slots=True)
class OpAccuracy:
    """The ratio at an op's result, which includes the noise of all that came before it."""

    kind: str
    span: Span | None
    decibels: float
    result: Tensor

    def __str__(self) -> str:
        place = f" ({self.span.file}:{self.span.line})" if self.span else ""
        return f"{self.decibels:6.1f} dB after {self.kind}{place}"


@dataclass(frozen=True, slots=True)
class Accuracy:
    """Signal-to-noise ratios in decibels. An output that was never finite has None."""

    precision: str
    data: str
    samples: int
    outputs: Mapping[str, float | None]
    ops: tuple[OpAccuracy, ...]
    diagnostics: tuple[Diagnostic, ...]

    def as_json(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "data": self.data,
            "samples": self.samples,
            "outputs": [{"name": name, "snr_db": value} for name, value in self.outputs.items()],
            "ops": [
                {
                    "op": op.kind,
                    "source": op.span and f"{op.span.file}:{op.span.line}",
                    "snr_db": op.decibels,
                }
                for op in self.ops
            ],
        }


@dataclass(slots=True)
class _Noise:
    """For integers, the signal is the number of elements and the noise the number that differ."""

    signal: float = 0.0
    noise: float = 0.0
    count: int = 0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if expected.dtype.kind != "f":
            self.count += expected.size
            self.signal += expected.size
            self.noise += int(np.count_nonzero(expected != actual))
            return
        ordinary = np.abs(expected.astype(np.float32)) < HUGE
        wanted = expected[ordinary].astype(np.float64)
        self.count += wanted.size
        self.signal += float(np.square(wanted).sum())
        self.noise += float(np.square(wanted - actual[ordinary]).sum())

    @property
    def decibels(self) -> float | None:
        if not self.count:
            return None
        if self.noise == 0:
            return EXACT_DECIBELS
        if self.signal == 0 or not math.isfinite(self.noise):
            return -EXACT_DECIBELS
        return round(min(10 * math.log10(self.signal / self.noise), EXACT_DECIBELS), 2)


def measure(
    quantized: Quantized,
    model: Model,
    *,
    per_op: bool = False,
    signature: str | None = None,
    runtime: str = "litert",
) -> Accuracy:
    """Raises if the model does not run, or an output is below the settings' `min_snr`."""
    reference, settings = quantized.reference, quantized.settings
    noises = {key: _Noise() for key in reference.outputs}
    count = 0
    floats = in_parts(reference, settings) or serialize(reference)
    with opened(floats) as exact, Session(model, runtime=runtime) as final:
        drawn = _random_in_domain(reference, exact) if quantized.samples is None else []
        for feeds in islice(quantized.samples or drawn, MOST_SAMPLES):
            expected = exact.run(feeds)
            actual = final.run(_encoded(feeds, quantized.graph), signature)
            for key, tensor in reference.outputs.items():
                held = quantized.graph.outputs[key]
                noises[key].add(expected[key], _decoded(actual[key], tensor, held))
            count += 1
    outputs = {key: noise.decibels for key, noise in noises.items()}
    ops = _op_accuracies(quantized, drawn) if per_op else ()
    data = "random" if drawn else "calibration"
    if settings.min_snr is not None:
        _require(outputs, settings.min_snr, quantized, drawn, ops)
    basis = f"{count} {data} sample{'s' * (count != 1)}"
    diagnostics = tuple(_output_notes(quantized, outputs, basis))
    return Accuracy(settings.precision, data, count, outputs, ops, diagnostics)


def _random_in_domain(graph: Graph, session: Loaded) -> list[Feeds]:
    signed = random_samples(graph.inputs, RANDOM_SAMPLES, positive=False)
    if not any(np.isnan(value).any() for value in session.run(signed[0]).values()):
        return signed
    return random_samples(graph.inputs, RANDOM_SAMPLES, positive=True)


def _encoded(feeds: Feeds, graph: Graph) -> Feeds:
    return {
        key: feeds[key] if feeds[key].dtype == tensor.dtype else Grid.of(tensor).encode(feeds[key])
        for key, tensor in graph.inputs.items()
    }


def _decoded(values: np.ndarray, original: Tensor, held: Tensor) -> np.ndarray:
    return Grid.of(held).decode(values) if is_real(original) and not is_real(held) else values


def _op_accuracies(quantized: Quantized, drawn: Sequence[Feeds]) -> tuple[OpAccuracy, ...]:
    """Worst first. Values that a grid gives up on purpose, such as masks, do not count."""
    computed = quantized.graph.producers()
    twins: dict[Op, Tensor] = {
        op: twin
        for op in quantized.source.ops
        if is_real(op.output)
        and op.kind != "DEQUANTIZE"
        and (twin := quantized.twins.get(op.output, op.output)) in computed
    }
    noises = {op: _Noise() for op in twins}

    def samples() -> Iterator[Feeds]:
        return islice(quantized.samples or drawn, MOST_SAMPLES)

    exact = trace(quantized.source, (op.output for op in twins), samples())
    encoded = (_encoded(feeds, quantized.graph) for feeds in samples())
    for expected, actual in zip(
        exact, trace(quantized.graph, twins.values(), encoded), strict=True
    ):
        for op, twin in twins.items():
            wanted = expected[op.output]
            if not is_real(twin):
                span = Grid.of(twin).extent
                wanted = np.clip(wanted, span.low, span.high)
            noises[op].add(wanted, _decoded(actual[twin], op.output, twin))
    found = [
        OpAccuracy(op.kind, op.span, decibels, twins[op])
        for op, noise in noises.items()
        if (decibels := noise.decibels) is not None
    ]
    return tuple(sorted(found, key=lambda each: each.decibels))


def _require(
    outputs: Mapping[str, float | None],
    least: float,
    quantized: Quantized,
    drawn: Sequence[Feeds],
    ops: Sequence[OpAccuracy],
) -> None:
    for key, decibels in outputs.items():
        if decibels is None:
            raise CompileError(
                f"--min-snr cannot be checked: the output `{key}` was never finite",
                help="give samples inside the kernel's domain with --calibration",
            )
        if decibels < least:
            worst = (ops or _op_accuracies(quantized, drawn))[:1]
            raise CompileError(
                f"the output `{key}` has a signal-to-noise ratio of {decibels:.1f} dB, "
                f"below --min-snr {least:g}",
                labels=[
                    (op.span, f"the noisiest op is this {op.kind}, at {op.decibels:.1f} dB")
                    for op in worst
                    if op.span
                ],
                help=_advice(quantized),
            )


def _advice(quantized: Quantized) -> str:
    advice = "-v lists the ops, worst first, and --keep-float exempts a step"
    if quantized.settings.precision == "int8":
        return f"{advice}; or try --precision int16x8, or another --calibration-method"
    return advice


def _output_notes(
    quantized: Quantized, outputs: Mapping[str, float | None], basis: str
) -> Iterator[Diagnostic]:
    producers = quantized.reference.producers()
    for key, decibels in outputs.items():
        tensor = quantized.reference.outputs[key]
        span = producers[tensor].span if tensor in producers else None
        subject = f"{quantized.settings.precision} output `{key}`"
        if decibels is None:
            message = f"{subject} was never finite on {basis}, so its accuracy is unknown"
            yield Diagnostic("warning", message, span, help="give samples with --calibration")
            continue
        if decibels == EXACT_DECIBELS:
            message = f"{subject} equals the float model's on {basis}"
        elif is_real(tensor):
            message = f"{subject}: signal-to-noise {decibels:.1f} dB on {basis}"
        else:
            message = f"{subject}: {10 ** (-decibels / 10):.2%} of its integers differ on {basis}"
        if decibels < GROSS_LOSS_DECIBELS and quantized.settings.min_snr is None:
            yield Diagnostic("warning", f"large loss in {message}", span, help=_advice(quantized))
        else:
            yield Diagnostic("info", message)
