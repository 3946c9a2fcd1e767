"""Real networks, quantized by nxpu, TensorFlow's converter and ai-edge-quantizer, on fresh data.

python -m benchmarks.quantized_accuracy --quantizer-python VENV/bin/python [ROW...]

ai-edge-quantizer pins its own LiteRT, so it needs an environment of its own. The status is 1 if
a bar is missed.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks import programs, real_samples
from benchmarks.commands import NXPU, save, with_tensorflow
from benchmarks.measuring import Command, cost, run
from benchmarks.whole_text_gpt2 import gpt2
from examples.common.program import Arrays, Program
from examples.gpt2 import checkpoint
from lowering.emit import read
from lowering.graph.ir import Graph
from lowering.quantize.observing.sensitivity import multiply_adds
from lowering.runtimes.vela import run_vela

HEADLINE_DECIBELS = 3
MEMORY_SAMPLES, MEMORY_GROWTH = (64, 512), 1.05


def cosine(_: Arrays, expected: np.ndarray, actual: np.ndarray) -> float:
    return expected @ actual / np.linalg.norm(expected) / np.linalg.norm(actual)


def same_class(_: Arrays, expected: np.ndarray, actual: np.ndarray) -> float:
    return float(expected.argmax() == actual.argmax())


def likelihood_gain(feeds: Arrays, expected: np.ndarray, actual: np.ndarray) -> float:
    """The change in the mean logarithm of the chance that is given to each next token."""

    def likelihood(logits: np.ndarray) -> float:
        logits = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), feeds["tokens"][1:]]
        return np.mean(chosen - np.log(np.exp(logits).sum(axis=1)))

    return likelihood(actual) - likelihood(expected)


NETWORKS = {
    "minilm": (programs.minilm, real_samples.sentences),
    "resnet18": (programs.resnet18, real_samples.photographs),
    "gpt2": (lambda: gpt2(checkpoint.load_checkpoint(checkpoint.MODEL)), real_samples.passages),
}


@dataclass(frozen=True)
class Row:
    """The mean `score` must reach `bar`, and `show` puts it in words."""

    network: str
    precision: str
    score: Callable[[Arrays, np.ndarray, np.ndarray], float]
    bar: float
    show: Callable[[float], str]
    flags: tuple[str, ...] = ()


ROWS = {
    "minilm-int16x8": Row("minilm", "int16x8", cosine, 0.995, "cosine {:.4f}".format),
    "minilm-mixed": Row(
        "minilm",
        "int8",
        cosine,
        0.98,
        "cosine {:.4f}".format,
        ("--target-snr", "18", "--device", "ethos-u85"),
    ),
    "resnet18-int8": Row("resnet18", "int8", same_class, 0.95, "same class {:.1%}".format),
    "gpt2-int4": Row(
        "gpt2",
        "int4-weights",
        likelihood_gain,
        -np.log(1.05),
        lambda gain: f"perplexity {np.exp(-gain) - 1:+.1%}",
    ),
}


class Host:
    """Runs a model of one output on real numbers, whatever its own types."""

    def __init__(self, path: Path):
        self.run = Interpreter(str(path)).get_signature_runner()

    def __call__(self, feeds: Arrays) -> np.ndarray:
        stored = {}
        for name, port in self.run.get_input_details().items():
            values, (scale, zero) = feeds[name], port["quantization"]
            if scale:
                limits = np.iinfo(port["dtype"])
                values = (np.rint(values / scale) + zero).clip(limits.min, limits.max)
            stored[name] = values.astype(port["dtype"])
        ((name, result),) = self.run(**stored).items()
        scale, zero = self.run.get_output_details()[name]["quantization"]
        return (result.astype(np.float32) - zero) * np.float32(scale or 1)


def ceiling(row: Row, exact: Host, model: Host, fresh: Arrays) -> str:
    """The score of a model whose only error is that its output is on `model`'s grid."""
    ((scale, _),) = (port["quantization"] for port in model.run.get_output_details().values())
    found = scored(row, exact, {"": lambda feeds: np.rint(exact(feeds) / scale) * scale}, fresh)
    return row.show(found[""][:, 0].mean())


def with_nxpu(folder: Path, model: Path, *flags: str | Path) -> Command:
    return [NXPU, "compile", folder / "pipeline.toml", "-o", model, *flags]


def prepare(program: Program, calibration: Arrays, folder: Path) -> None:
    np.savez(save(program, folder) / "calibration.npz", **calibration)
    run(with_nxpu(folder, folder / "float.tflite", "--verify", "load"))


def commands(name: str, folder: Path, quantizer_python: Path) -> dict[str, Command]:
    """Each writes `<name>.<tool>.tflite`. TensorFlow's converter has no int4."""
    row, peer = ROWS[name], Path(__file__).with_name("quantizer_peer.py")
    flags = ["--precision", row.precision, "--calibration", folder / "calibration.npz", *row.flags]
    made = {
        "nxpu": with_nxpu(
            folder, folder / f"{name}.nxpu.tflite", *flags, "--report", folder / f"{name}.json"
        ),
        "ai-edge-quantizer": [
            quantizer_python,
            peer,
            folder,
            row.precision,
            folder / f"{name}.ai-edge-quantizer.tflite",
        ],
    }
    if row.precision != "int4-weights":
        flags = ["--precision", row.precision, "--model", f"{name}.tensorflow.tflite"]
        made["tensorflow"] = [*with_tensorflow(folder), *flags]
    return made


def scored(row: Row, exact: Host, models: dict[str, Host], fresh: Arrays) -> dict[str, np.ndarray]:
    """For each model, a row for each sample: its score, and its signal-to-noise ratio."""
    found = {tool: [] for tool in models}
    for values in zip(*fresh.values(), strict=True):
        expected = exact(feeds := dict(zip(fresh, values, strict=True)))
        for tool, model in models.items():
            error = (actual := model(feeds).reshape(expected.shape)) - expected
            decibels = 10 * np.log10(np.vdot(expected, expected) / np.vdot(error, error))
            found[tool].append((row.score(feeds, expected, actual), decibels))
    return {tool: np.array(rows) for tool, rows in found.items()}


def float_ops(graph: Graph) -> int:
    return sum(any(t.dtype == "float32" for t in (*op.operands, *op.outputs)) for op in graph.ops)


def graph_of(path: Path) -> Graph:
    return read(path.read_bytes()).graph


def check_row(name: str, folder: Path, fresh: Arrays, quantizer_python: Path) -> dict[str, bool]:
    """Prints the row's figures, and gives each of its bars with whether it holds."""
    row = ROWS[name]
    costs = {tool: cost(each) for tool, each in commands(name, folder, quantizer_python).items()}
    files = {tool: folder / f"{name}.{tool}.tflite" for tool in costs}
    hosts = {tool: Host(path) for tool, path in files.items()}
    for peer in list(hosts)[1:]:
        try:
            hosts[peer]({key: values[0] for key, values in fresh.items()})
        except RuntimeError as error:
            print(f"  {peer:18} made in {costs[peer][0]:.1f} s, but it does not run: {error}")
            del hosts[peer]
    results = scored(row, Host(folder / "float.tflite"), hosts, fresh)
    for tool, (scores, decibels) in ((tool, each.T) for tool, each in results.items()):
        halves = " and ".join(
            f"{row.show(s.mean())} at {np.median(d):.1f} dB"
            for s, d in zip(np.split(scores, 2), np.split(decibels, 2), strict=True)
        )
        print(
            f"  {tool:18} {row.show(scores.mean())}, {np.median(decibels):.1f} dB "
            f"(halves: {halves}); "
            f"{files[tool].stat().st_size / 1e6:.1f} MB, "
            f"{float_ops(graph_of(files[tool]))} float ops; "
            f"made in {costs[tool][0]:.1f} s and {costs[tool][1] / 1e6:.0f} MB"
        )
    if row.score is same_class:
        best = ceiling(row, Host(folder / "float.tflite"), hosts["nxpu"], fresh)
        print(f"  the float model's own output, rounded to nxpu's int8 steps: {best}")
    (scores, decibels), graph = results.pop("nxpu").T, graph_of(files["nxpu"])
    report = json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
    headline = report["models"][0]["accuracy"]["outputs"][0]["snr_db"]
    bars = {
        f"reaches {row.show(row.bar)}": scores.mean() >= row.bar,
        "no worse than either peer": all(scores.mean() >= x[:, 0].mean() for x in results.values()),
        f"its headline, {headline:.1f} dB, holds": abs(headline - np.median(decibels))
        <= HEADLINE_DECIBELS,
    }
    if row.precision != "int4-weights":
        bars["no float op"] = not float_ops(graph)
    if row.network == "minilm":
        ratio = costs["nxpu"][0] / max(each[0] for tool, each in costs.items() if tool != "nxpu")
        bars[f"takes {ratio:.2f} of the slower peer's time"] = ratio <= 1
    if row.flags:
        narrow = sum(multiply_adds(op) for op in graph.ops if op.output.dtype == "int8")
        share = narrow / sum(map(multiply_adds, graph.ops))
        bars[f"{share:.1%} of the multiply-adds are in int8"] = share >= 0.9
        on_cpu = run_vela(files["nxpu"].read_bytes(), "ethos-u85-256").cpu_operators
        bars[f"{on_cpu} ops on the CPU of an Ethos-U85"] = not on_cpu
    return bars


def check_memory(folder: Path) -> dict[str, bool]:
    """One large layer, whose samples would soon outweigh it."""
    program, peaks = programs.matmul(), []
    for count in MEMORY_SAMPLES:
        samples = np.random.default_rng(0).standard_normal(
            (count, *program.shapes["x"]), np.float32
        )
        np.savez(save(program, folder) / "calibration.npz", x=samples)
        flags = "--precision", "int8", "--calibration", folder / "calibration.npz"
        peaks.append(cost(with_nxpu(folder, folder / "nxpu.tflite", *flags))[1])
    facts = " and ".join(
        f"{peak / 1e6:.0f} MB for {n} samples"
        for peak, n in zip(peaks, MEMORY_SAMPLES, strict=True)
    )
    return {facts: peaks[1] <= MEMORY_GROWTH * peaks[0]}


def main() -> None:
    names = [*ROWS, "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--quantizer-python", type=Path, required=True)
    parser.add_argument("--text", type=Path, default=real_samples.DICTIONARY)
    parser.add_argument("--folder", type=Path, help="keep the models here")
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        root, fresh = options.folder or Path(scratch), {}
        for name in options.rows:
            print(name, flush=True)
            if name == "memory":
                bars = check_memory(root / name)
            else:
                if (network := ROWS[name].network) not in fresh:
                    program, samples = NETWORKS[network]
                    calibration, fresh[network] = samples(options.text)
                    prepare(program(), calibration, root / network)
                bars = check_row(name, root / network, fresh[network], options.quantizer_python)
            for bar, holds in bars.items():
                print(f"  {'ok    ' if holds else 'MISSED'} {bar}", flush=True)
            missed |= not all(bars.values())
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
