"""TFLite Micro, with its reference kernels. The `config` is the arena's size in bytes, if any."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowering.runtimes.channel import Arrays
from lowering.runtimes.engines.child import run_logged
from lowering.runtimes.outcome import Outcome, Refused, Runs, installed

# Pages that are never touched cost nothing.
AMPLE_ARENA = 1 << 30
ALIGNMENT = 16

_COMPLAINT = r"^(?!\[Recording|INFO)(?:tensorflow/lite/micro/)?(\S.*)"
_ARENA = re.compile(r"Arena allocation total (\d+) bytes")


def attempt(config: str, model: bytes, runs: Runs) -> Outcome:
    tool = installed("tflite-micro", "micro")
    if len({key for key, _ in runs}) > 1:
        raise Refused("it runs only the first signature of a model")
    outputs, log = run_logged(__name__, config, model, runs, _COMPLAINT)
    return Outcome(tool, outputs, figures={"arena_bytes": int(_ARENA.findall(log)[0])})


def arena_bytes(model: bytes, runs: Runs) -> int:
    """A size at which the model was run. Loading takes some room beyond what stays in use."""
    used, spare = attempt("", model, runs).figures["arena_bytes"], 256
    while (size := -(-(used + spare) // ALIGNMENT) * ALIGNMENT) < AMPLE_ARENA:
        try:
            attempt(str(size), model, runs)
        except Refused:
            spare *= 2
        else:
            break
    return size


def load(
    model: bytes, interpreter: Any, described: Mapping[str, Any], config: str
) -> dict[str, Any]:
    from tflite_micro import runtime

    micro = runtime.Interpreter.from_bytes(model, arena_size=int(config or AMPLE_ARENA))
    micro.print_allocations()
    key, runner = next(iter(described.items()))
    # It knows no signatures, only positions.
    inputs, outputs = (
        [tensor["index"] for tensor in side]
        for side in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run(**feeds: np.ndarray) -> Arrays:
        for name, port in runner.get_input_details().items():
            micro.set_input(feeds[name], inputs.index(port["index"]))
        micro.invoke()
        ports = runner.get_output_details()
        return {name: micro.get_output(outputs.index(ports[name]["index"])) for name in ports}

    return {key: run}
