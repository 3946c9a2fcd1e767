"""Runs the final bytes beside the float model, says how far apart they are, and refuses a ruin."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from tempfile import TemporaryFile
from typing import Any, Literal

import numpy as np

from grammar.diagnostics import CompileError, Diagnostic
from grammar.frozen import frozen
from lowering.emit import serialize
from lowering.graph.ir import Graph
from lowering.graph.lazy import release_heap
from lowering.quantize.figures import EXACT_DECIBELS, Figures, Tally, encoded
from lowering.quantize.float_model import in_parts
from lowering.quantize.grid import is_real
from lowering.quantize.observing.holdout import PLENTY
from lowering.quantize.observing.samples import Samples, random_samples
from lowering.quantize.observing.statistics import on_sample
from lowering.quantize.op_noise import OpAccuracy, culprit, op_accuracies
from lowering.quantize.stage import Quantized
from lowering.runtimes.interpreter import Loaded, Model, Session, opened

RANDOM_SAMPLES = 4
# With more input elements than this, as in a decoder's caches, half as many are held.
LARGE_SAMPLE = 1 << 23
# Below this, the noise is over a tenth of the signal.
GROSS_LOSS_DECIBELS = 20.0
# Below this it is a third, and the signal counts as lost. So do integers of which half differ.
LOST_DECIBELS, LOST_INTEGERS_DECIBELS = 10.0, 3.0

Data = Literal["held-out", "cross-validated", "calibration", "random"]
BASES: Mapping[Data, str] = {
    "held-out": "{} that did not calibrate it",
    "cross-validated": "{}, each left out of the calibration in its turn",
    "calibration": "the only calibration sample",
    "random": "{} of random numbers",
}


@frozen
class Accuracy:
    """An output that was never finite has None. `ops` are in running order."""

    precision: str
    data: Data
    samples: int
    outputs: Mapping[str, Figures | None]
    ops: tuple[OpAccuracy, ...]
    diagnostics: tuple[Diagnostic, ...]

    def worst_first(self) -> list[OpAccuracy]:
        return sorted(self.ops, key=lambda op: op.decibels)

    def as_json(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "data": self.data,
            "samples": self.samples,
            "outputs": [_output_json(name, figures) for name, figures in self.outputs.items()],
            "ops": [
                {
                    "op": op.kind,
                    "source": op.span and f"{op.span.file}:{op.span.line}",
                    "snr_db": op.decibels,
                    "noise_share": op.share,
                }
                for op in self.worst_first()
            ],
        }


def _output_json(name: str, figures: Figures | None) -> dict[str, Any]:
    if figures is None:
        return {"name": name, "snr_db": None}
    channel = figures.channel
    return {
        "name": name,
        "snr_db": figures.typical,
        "worst_sample": {"number": figures.worst_sample, "snr_db": figures.worst},
        "worst_channel": channel and {"where": channel[0], "snr_db": channel[1]},
        "parts": [{"where": str(part), "snr_db": value} for part, value in figures.parts],
    }


def measure(
    quantized: Quantized,
    model: Model,
    *,
    per_op: bool = False,
    signature: str | None = None,
    runtime: str = "litert",
) -> Accuracy:
    """Raises if the model does not run, or an output is below the bar."""
    reference, settings, division = quantized.reference, quantized.settings, quantized.division
    own, stand_ins = Tally(reference, quantized.parts), Tally(reference, quantized.parts)

    def compare(
        tally: Tally, graph: Graph, written: Model, samples: Samples, key: str | None
    ) -> None:
        with Session(written, runtime=runtime) as run:
            for number, feeds in zip(samples.numbers, samples, strict=True):
                tally.add(number, pickle.load(spool), run.run(encoded(feeds, graph), key), graph)

    # The float model's results wait on disk, so that the two models are never in memory together.
    with TemporaryFile() as spool:
        with opened(in_parts(reference, settings) or serialize(reference)) as exact:
            data: Data = "random"
            if division is None:
                samples = _random_in_domain(reference, exact)
            else:
                samples = division.held_out or division.fitting
                data = "held-out" if division.held_out else "calibration"
            for batch in samples, *(fold for _, fold in quantized.stand_ins):
                for number, feeds in zip(batch.numbers, batch, strict=True):
                    with on_sample(number):
                        pickle.dump(exact.run(feeds), spool, protocol=5)
        spool.seek(0)
        del exact, feeds
        release_heap()
        compare(own, quantized.graph, model, samples, signature)
        for graph, fold in quantized.stand_ins:
            compare(stand_ins, graph, serialize(graph), fold, None)
    ops = op_accuracies(quantized, samples) if per_op else ()
    tally, outputs = own, own.figures()
    _require(outputs, quantized, samples, ops)
    if stand_ins.count:
        data, tally, outputs = "cross-validated", stand_ins, stand_ins.figures()
        _require(outputs, quantized, samples, ops)
    basis = BASES[data].format(f"{tally.count} sample{'s' * (tally.count != 1)}")
    notes = tuple(_notes(quantized, outputs, basis, is_fair=data != "calibration"))
    return Accuracy(settings.precision, data, tally.count, outputs, ops, notes)


def _random_in_domain(graph: Graph, session: Loaded) -> Samples:
    is_large = sum(tensor.size for tensor in graph.inputs.values()) > LARGE_SAMPLE
    count = RANDOM_SAMPLES // 2 if is_large else RANDOM_SAMPLES
    signed = random_samples(graph.inputs, count, positive=False)
    if not any(np.isnan(value).any() for value in session.run(next(iter(signed))).values()):
        return signed
    return random_samples(graph.inputs, count, positive=True)


def _require(
    outputs: Mapping[str, Figures | None],
    quantized: Quantized,
    samples: Samples,
    ops: Sequence[OpAccuracy],
) -> None:
    least = quantized.settings.min_snr
    for key, figures in outputs.items():
        if figures is None:
            if least is None:
                continue
            raise CompileError(
                f"--min-snr cannot be checked: the output `{key}` was never finite",
                help="give samples inside the kernel's domain with --calibration",
            )
        lost = (
            LOST_DECIBELS if is_real(quantized.reference.outputs[key]) else LOST_INTEGERS_DECIBELS
        )
        part, value = figures.weakest_part
        if value >= (lost if least is None else least):
            continue
        subject = f"the output `{key}`" + (f", in {part}," if part else "")
        ratio = f"a signal-to-noise ratio of {value:.1f} dB"
        op = culprit(ops or op_accuracies(quantized, samples))
        advice = _advice(quantized, figures, op)
        raise CompileError(
            f"{subject} has lost its signal in {quantized.settings.precision}: it has {ratio}"
            if least is None
            else f"{subject} has {ratio}, below --min-snr {least:g}",
            labels=[(op.span, f"this {op.kind} adds the most noise")] if op and op.span else [],
            help=f"{advice}. --min-snr lowers the bar" if least is None else advice,
        )


def _advice(quantized: Quantized, figures: Figures, op: OpAccuracy | None = None) -> str:
    settings, division = quantized.settings, quantized.division
    target = f"--target-snr {max(settings.min_snr or 0, GROSS_LOSS_DECIBELS):g}"
    ways = []
    if figures.weakest_part[0] and not settings.split_outputs:
        ways.append("--split-outputs gives each part of it an output and a scale of its own")
    if division is None:
        ways.append("--calibration gives real samples in place of random ones")
    elif len(division.fitting) < PLENTY and not division.held_out:
        ways.append("more samples in --calibration may help")
    if settings.precision in ("int8", "int4-weights") and not settings.is_mixed:
        wider = "int16" if settings.needs_calibration else "int8"
        ways.append(f"{target} gives {wider} to the ops that need it")
    if op and op.steps:
        ways.append(f"--keep-float {op.steps[0] + 1} leaves that op's step in float")
    else:
        ways.append("-v lists the ops, and --keep-float leaves a step in float")
    return "; ".join(ways)


def _notes(
    quantized: Quantized, outputs: Mapping[str, Figures | None], basis: str, *, is_fair: bool
) -> Iterator[Diagnostic]:
    producers, settings = quantized.reference.producers(), quantized.settings
    for key, figures in outputs.items():
        tensor = quantized.reference.outputs[key]
        span = producers[tensor].span if tensor in producers else None
        subject = f"{settings.precision} output `{key}`"
        if figures is None:
            message = f"{subject} was never finite on {basis}, so its accuracy is unknown"
            yield Diagnostic("warning", message, span, help="give samples with --calibration")
            continue
        if not is_fair:
            message = f"{subject} has no figure of accuracy: its only sample chose the scales"
            yield Diagnostic("warning", message, span, help="give more with --calibration")
            continue
        message = subject + _described(figures, basis, is_real(tensor))
        value, target = figures.weakest_part[1], settings.target_snr
        if target is not None and value < target:
            advice = _advice(quantized, figures)
            yield Diagnostic("warning", f"{message}; that misses --target-snr", span, help=advice)
        elif value < GROSS_LOSS_DECIBELS and settings.min_snr is None and target is None:
            advice = _advice(quantized, figures)
            yield Diagnostic("warning", f"large loss in {message}", span, help=advice)
        else:
            yield Diagnostic("info", message)


def _described(figures: Figures, basis: str, is_float: bool) -> str:
    if figures.worst == EXACT_DECIBELS:
        return f" equals the float model's on {basis}"
    if not is_float:
        return f": {10 ** (-figures.typical / 10):.2%} of its integers differ on {basis}"
    facts = [
        f": signal-to-noise {figures.typical:.1f} dB, typically, on {basis}",
        f"worst sample {figures.worst:.1f} dB (number {figures.worst_sample})",
    ]
    if figures.parts:
        part, value = min(figures.parts, key=lambda pair: pair[1])
        facts.append(f"worst part {value:.1f} dB ({part})")
    elif figures.channel:
        facts.append(f"worst channel {figures.channel[1]:.1f} dB ({figures.channel[0]})")
    return "; ".join(facts)
