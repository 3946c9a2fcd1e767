"""OpenVINO's reader of TFLite models, with its CPU back end in f32."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lowering.runtimes.channel import Arrays
from lowering.runtimes.engines.child import run_logged
from lowering.runtimes.outcome import Outcome, Refused, Runs, installed

_COMPLAINT = r"(No conversion rule found.*)"


def attempt(config: str, model: bytes, runs: Runs) -> Outcome:
    tool = installed("openvino", "openvino")
    if len({key for key, _ in runs}) > 1:
        raise Refused("it runs only the first signature of a model")
    return Outcome(tool, run_logged(__name__, config, model, runs, _COMPLAINT)[0])


def load(
    model: bytes, interpreter: Any, described: Mapping[str, Any], config: str
) -> dict[str, Any]:
    # Importing its converter, which is not needed, would send usage statistics.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    with tempfile.TemporaryDirectory(prefix="nxpu-") as folder:
        path = Path(folder, "model.tflite")
        path.write_bytes(model)
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        compiled = openvino.Core().compile_model(path, "CPU", settings)
    key, runner = next(iter(described.items()))
    inputs, outputs = (
        [tensor["index"] for tensor in side]
        for side in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run(**feeds: np.ndarray) -> Arrays:
        given = runner.get_input_details().items()
        results = compiled({inputs.index(port["index"]): feeds[name] for name, port in given})
        ports = runner.get_output_details()
        return {name: results[outputs.index(ports[name]["index"])] for name in ports}

    return {key: run}
