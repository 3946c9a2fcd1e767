"""The child process of a session. It alone imports the interpreter, and may die of it."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import sys
import time
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from lowering.runtimes.channel import Arrays, receive, send

DEFAULT_SIGNATURE = "serving_default"
PACKAGES = {"litert": "ai-edge-litert", "tensorflow": "tensorflow"}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class _MainSubgraph:
    """Stands in for a signature runner in a model that has no signature."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter

    def get_input_details(self) -> dict[str, Any]:
        return _by_name(self._interpreter.get_input_details())

    def get_output_details(self) -> dict[str, Any]:
        return _by_name(self._interpreter.get_output_details())

    def __call__(self, /, **feeds: np.ndarray) -> dict[str, np.ndarray]:
        interpreter, inputs = self._interpreter, self.get_input_details()
        for name, array in feeds.items():
            interpreter.resize_tensor_input(inputs[name]["index"], array.shape)
        interpreter.allocate_tensors()
        for name, array in feeds.items():
            interpreter.set_tensor(inputs[name]["index"], array)
        interpreter.invoke()
        outputs = self.get_output_details()
        return {name: interpreter.get_tensor(outputs[name]["index"]) for name in outputs}


def _by_name(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    names = [tensor["name"] for tensor in tensors]
    if all(names) and len(set(names)) == len(names):
        return dict(zip(names, tensors, strict=True))
    return {f"tensor_{tensor['index']}": tensor for tensor in tensors}


def _open(model: bytes | str, runtime: str, xnnpack: bool, threads: int) -> Any:
    try:
        if runtime == "tensorflow":
            import tensorflow as tf

            create, resolvers = tf.lite.Interpreter, tf.lite.experimental.OpResolverType
        else:
            from ai_edge_litert import interpreter as litert

            create, resolvers = litert.Interpreter, litert.OpResolverType
    except ImportError as error:
        raise ImportError(f"{error}; install it with `pip install {PACKAGES[runtime]}`") from error
    resolver = resolvers.AUTO if xnnpack else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    source = {"model_path" if isinstance(model, str) else "model_content": model}
    return create(**source, num_threads=threads, experimental_op_resolver_type=resolver)


def _runners(interpreter: Any) -> dict[str, Any]:
    keys = list(interpreter.get_signature_list())
    if not keys:
        return {DEFAULT_SIGNATURE: _MainSubgraph(interpreter)}
    return {key: interpreter.get_signature_runner(key) for key in keys}


def _ports(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {
            "shape": tensor["shape"].tolist(),
            "dtype": np.dtype(tensor["dtype"]).name,
            "scale": float(tensor["quantization"][0]),
            "zero_point": int(tensor["quantization"][1]),
            "signature": tensor["shape_signature"].tolist(),
        }
        for name, tensor in tensors.items()
    }


def _invoke(runner: Any, feeds: Arrays, repeat: int) -> tuple[list[float], Arrays]:
    """Run once, then time `repeat` further runs."""
    outputs = _call(runner, feeds)
    seconds = []
    for _ in range(repeat):
        started = time.perf_counter()
        _call(runner, feeds)
        seconds.append(time.perf_counter() - started)
    return seconds, outputs


def _call(runner: Any, feeds: Arrays) -> Arrays:
    if "self" not in feeds or not hasattr(runner, "_inputs"):
        return runner(**feeds)
    # The runner takes its inputs as keywords, among which `self` is taken.
    spare = "_" * (1 + max(map(len, feeds)))
    if "self" in runner._inputs:
        runner._inputs[spare] = runner._inputs.pop("self")
    return runner(**{spare if name == "self" else name: feeds[name] for name in feeds})


def serve(
    requests: IO[bytes], replies: IO[bytes], model: bytes | str, settings: Mapping[str, Any]
) -> None:
    """Load `model`, describe it, and answer requests until the session ends.

    With an `engine`, the interpreter only describes the model, and that module's `load` runs it.
    """
    log = os.open(settings["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        interpreter = _open(model, settings["runtime"], settings["xnnpack"], settings["threads"])
        if not settings["engine"]:
            interpreter.allocate_tensors()
        runners = _runners(interpreter)
        described = {
            key: [_ports(runner.get_input_details()), _ports(runner.get_output_details())]
            for key, runner in runners.items()
        }
        if settings["engine"]:
            engine = importlib.import_module(settings["engine"])
            runners = engine.load(model, interpreter, runners, settings["config"])
    except Exception as error:
        send(replies, {"error": str(error)}, {})
        return
    send(replies, {"signatures": described}, {})
    _keep_freed_memory()
    while True:
        _answer(runners, *receive(requests), replies)


def _keep_freed_memory() -> None:
    """glibc would give back the outputs of each run, and fault their pages in again on the next."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_MMAP_THRESHOLD, 1 << 25)


def _answer(
    runners: Mapping[str, Any], request: Mapping[str, Any], feeds: Arrays, replies: IO[bytes]
) -> None:
    """A function of its own, so that no array of one request outlives it."""
    try:
        seconds, outputs = _invoke(runners[request["signature"]], feeds, request["repeat"])
        send(replies, {"seconds": seconds}, {} if seconds else outputs)
    except Exception as error:
        send(replies, {"error": str(error)}, {})


def _main() -> None:
    """Where a process cannot fork, the model comes first on standard input."""
    replies = os.fdopen(os.dup(1), "wb")
    message, arrays = receive(sys.stdin.buffer)
    model = arrays["model"].tobytes() if arrays else message["path"]
    serve(sys.stdin.buffer, replies, model, json.loads(sys.argv[1]))


if __name__ == "__main__":
    _main()
