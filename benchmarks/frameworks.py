"""Networks recorded from WebGPU frameworks, against TensorFlow's conversion of the same networks.

    python -m benchmarks.frameworks [--frameworks NAME...] [--networks NAME...] [--keep FOLDER]

Needs npm, Chromium, nxpu's `browser`, `tensorflow` and `vela` extras, onnx, and tinygrad 0.14.0,
which finds Dawn by `WEBGPU_PATH`. It exits with 1 if a ratio is past its bar. RESHAPE is not
counted. With `--keep`, the recordings and TensorFlow's models stay there for the next run.
"""

import argparse
import contextlib
import functools
import http.server
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.commands import NXPU
from benchmarks.framework_programs.networks import NETWORKS, Network
from benchmarks.framework_programs.to_onnx import save_onnx
from benchmarks.inference import race
from benchmarks.measuring import run
from lowering.emit import read
from lowering.runtimes.vela import VelaResult, run_vela

PROGRAMS = Path(__file__).with_name("framework_programs")
FRAMEWORKS = ("onnxruntime", "onnxruntime-jsep", "tinygrad", "jax-js", "tfjs")
ACCELERATOR = "ethos-u55-128"
MOST_OPS, MOST_TIME, MOST_CYCLES = 1.1, 1.05, 1.05
TOLERANCE = 1e-4


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def served(root: Path) -> Iterator[str]:
    """The address of the page, with its packages, on this machine alone."""
    for name in ("index.html", "page.js", "package.json"):
        shutil.copy(PROGRAMS / name, root)
    if not (root / "node_modules").exists():
        run(["npm", "install", "--prefix", root])
    handler = functools.partial(QuietFiles, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def record(root: Path, name: str, framework: str) -> Path:
    """The manifest of the network on the framework."""
    folder = root / name / framework
    capture = [NXPU, "capture", "-o", folder]
    if (folder / "recording.nxtrace").exists():
        run([*capture, folder / "recording.nxtrace"])
    elif framework == "tinygrad":
        program = ["env", "DEV=WEBGPU", sys.executable, PROGRAMS / "on_tinygrad.py", root / name]
        run([*capture, "--", *program])
    else:
        with served(root) as page:
            patience = ["--idle", "20", "--timeout", "400"]
            run([*capture, *patience, f"{page}?framework={framework}&folder={name}"])
    return folder / "pipeline.toml"


def count_ops(path: Path) -> int:
    return sum(op.kind != "RESHAPE" for op in read(path.read_bytes(), str(path)).graph.ops)


def evaluate(path: Path, x: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The feeds of a model with one input and one output, and its result."""
    runner = Interpreter(model_path=str(path)).get_signature_runner()
    ((name, port),) = runner.get_input_details().items()
    feeds = {name: x.reshape(port["shape"])}
    (result,) = runner(**feeds).values()
    return feeds, result.ravel()


@functools.cache
def on_vela(path: Path) -> VelaResult:
    return run_vela(path.read_bytes(), ACCELERATOR)


def compare(manifest: Path, network: Network, layout: str) -> tuple[str, bool]:
    """The figures, and whether all are within their bars."""
    folder, peers = manifest.parent, manifest.parents[1]
    ours, theirs = folder / "nxpu.tflite", folder / "tensorflow.tflite"
    run([NXPU, "compile", manifest, "-o", ours])
    shutil.copy(peers / f"{layout}-float32.tflite", theirs)
    unseen = network.inputs(1, seed=2)
    (our_feeds, actual), (their_feeds, expected) = (evaluate(p, unseen) for p in (ours, theirs))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())
    ops = count_ops(ours), count_ops(theirs)
    times = race(folder, {"nxpu": our_feeds, "tensorflow": their_feeds})
    slowdown = min(times.ours) / min(times.theirs)
    text = f"ops {ops[0]} / {ops[1]}, CPU time {slowdown:.3f}"
    holds = ops[0] <= MOST_OPS * ops[1] and slowdown <= MOST_TIME
    if len(network.shape) == 4:
        flags = ["--precision", "int8", "--verify", "load"]
        run([NXPU, "compile", manifest, *flags, "-o", folder / "int8.tflite"])
        mine, peer = on_vela(folder / "int8.tflite"), on_vela(peers / f"{layout}-int8.tflite")
        text += f", cycles {mine.cycles / peer.cycles:.3f}, ops on the CPU {mine.cpu_operators}"
        holds &= mine.cycles <= MOST_CYCLES * peer.cycles and not mine.cpu_operators
    return text, holds


def prepare(root: Path, networks: dict[str, Network]) -> None:
    """Writes each network for the frameworks, and has TensorFlow convert it."""
    for name, network in networks.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        network.save(root / name)
        save_onnx(network, root / name / "network.onnx")
    if missing := [name for name in networks if not any((root / name).glob("*.tflite"))]:
        run([sys.executable, "-m", "benchmarks.framework_programs.to_tflite", root, *missing])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    networks, misses = {name: NETWORKS[name]() for name in options.networks}, 0
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.keep or Path(scratch)).resolve()
        prepare(root, networks)
        for name, network in networks.items():
            for framework in options.frameworks:
                layout = "nhwc" if framework == "tfjs" else "nchw"
                text, holds = compare(record(root, name, framework), network, layout)
                print(f"{name:12}{framework:17}{text}{'' if holds else '  MISSED'}", flush=True)
                misses += not holds
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
