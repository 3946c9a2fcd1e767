"""LiteRT's GPU accelerator, in f32. Without a GPU it runs on SwiftShader, a software driver."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowering.runtimes.channel import Arrays
from lowering.runtimes.engines.child import run_logged
from lowering.runtimes.outcome import Absent, Outcome, Refused, Runs, installed

SWIFTSHADER = [
    Path(folder, "vk_swiftshader_icd.json")
    for folder in ("/usr/lib/chromium", "/usr/lib64/chromium-browser", "/opt/google/chrome")
]
DRIVER_VARIABLE = "VK_ICD_FILENAMES"

_COMPLAINT = r"^(?:[EF]\d+ .*\] (?:Failed to create \S+ )|F\d+ .*?\] )(.*)"
_INVALID_SHADER = re.compile(r"Validation error: (.*)")
_DECLINED = re.compile(r"^([A-Z][A-Z0-9_]+): (.*)", re.M)
_STARTED = "Selected adapter"
_LEFT = re.compile(r"(\d+) operations will run on the CPU")


def attempt(config: str, model: bytes, runs: Runs) -> Outcome:
    if not _driver():
        raise Absent(
            "no Vulkan driver was found for LiteRT's GPU accelerator",
            help=f"install Chromium, which has one, or name yours in {DRIVER_VARIABLE}",
        )
    tool = f"the GPU accelerator of {installed('ai-edge-litert', '')}"
    try:
        outputs, log = run_logged(__name__, config, model, runs, _COMPLAINT)
    except Refused as refusal:
        if str(refusal).startswith("Unsupported dtype"):
            raise Absent(f"the Python binding of {tool} has no such port: {refusal}") from None
        raise
    if _STARTED not in log:
        raise Absent(f"{tool} did not start on the Vulkan driver {_driver()}")
    # The accelerator carries on after this, and gives zeros.
    if invalid := _INVALID_SHADER.search(log):
        raise Refused(f"it writes an invalid shader: {invalid[1]}")
    reasons = dict(_DECLINED.findall(log))
    return Outcome(
        tool,
        outputs,
        ops_on_cpu=sum(map(int, _LEFT.findall(log))),
        declined={kind: reasons[kind] for kind in reasons.keys() - {"INFO", "WARNING", "ERROR"}},
    )


def _driver() -> str:
    return os.environ.get(DRIVER_VARIABLE) or next((str(p) for p in SWIFTSHADER if p.exists()), "")


def load(model: bytes, _: Any, described: Mapping[str, Any], config: str) -> dict[str, Any]:
    os.environ[DRIVER_VARIABLE] = _driver()
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

    both = HardwareAccelerator.GPU | HardwareAccelerator.CPU
    options = Options(both, gpu_options=GpuOptions(enforce_f32=True))
    compiled = CompiledModel.from_buffer(model, options=options)
    return {
        key: partial(_run, compiled, key, runner.get_output_details())
        for key, runner in described.items()
    }


def _run(compiled: Any, key: str, ports: Mapping[str, Any], /, **feeds: np.ndarray) -> Arrays:
    inputs = {name: compiled.create_input_buffer_by_name(key, name) for name in feeds}
    outputs = {name: compiled.create_output_buffer_by_name(key, name) for name in ports}
    for name, values in feeds.items():
        inputs[name].write(values)
    compiled.run_by_name(key, inputs, outputs)
    return {
        name: outputs[name].read(int(port["shape"].prod()), port["dtype"]).reshape(port["shape"])
        for name, port in ports.items()
    }
