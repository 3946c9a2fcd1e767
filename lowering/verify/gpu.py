"""Runs a kernel on a real WebGPU implementation, through the optional `wgpu` package."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import field
from functools import cache
from typing import Any

import numpy as np

from grammar.diagnostics import BadInput
from grammar.frontend import load
from grammar.frozen import frozen
from grammar.ir import Override, Variable
from grammar.types import round_up, size_of
from lowering.launch.step import Step
from lowering.verify.executor.run import Data, parameter_bytes
from lowering.verify.ports import fitted

FEATURES = ("shader-f16", "subgroup")


@frozen
class Shader:
    """Plain WGSL, and the values of its overrides."""

    text: str
    overrides: Mapping[Override, bool | int | float] = field(default_factory=dict)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Graphics drivers write to standard error while they are probed."""
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@cache
def device() -> Any:
    """The best adapter's device. Raises BadInput if there is none, or no `wgpu`."""
    try:
        import wgpu
    except ImportError:
        raise BadInput(
            "--reference wgpu needs the `wgpu` package", help="pip install wgpu"
        ) from None
    with _quiet():
        adapters = wgpu.gpu.enumerate_adapters_sync()
    adapters = [adapter for adapter in adapters if adapter.info["backend_type"] != "OpenGL"]
    if not adapters:
        raise BadInput(
            "wgpu found no device",
            help="on Debian, mesa-vulkan-drivers and libvulkan1 give it one that runs on the CPU",
        )
    adapter = min(adapters, key=lambda each: each.info["adapter_type"] == "CPU")
    features = [feature for feature in FEATURES if feature in adapter.features]
    return adapter.request_device_sync(required_features=features)


@cache
def subgroup_size() -> int:
    """The size that the device's subgroups really have."""
    text = """@group(0) @binding(0) var<storage, read_write> found: u32;
        @compute @workgroup_size(64) fn main(@builtin(subgroup_size) size: u32) { found = size; }"""
    step = Step(load(text, "subgroup_size.wgsl").entry_points[0], (1, 1, 1))
    return int(run_on_gpu(Shader(text), step, Data())["found"].view(np.uint32)[0])


def run_on_gpu(shader: Shader, step: Step, data: Data) -> dict[str, np.ndarray]:
    """The bytes of each writable buffer after the whole dispatch."""
    gpu = device()
    import wgpu

    try:
        buffers = {each: _upload(gpu, each, step, data) for each in step.entry.resources}
        _dispatch(gpu, shader, step, buffers)
        return {
            variable.name: np.frombuffer(gpu.queue.read_buffer(buffer), np.uint8)
            for variable, buffer in buffers.items()
            if variable.space == "storage" and variable.writable
        }
    except (wgpu.GPUError, wgpu.GPUPipelineError) as error:
        reason = " ".join(str(error).split())
        raise BadInput(
            f"wgpu cannot run this kernel: {reason}",
            step.entry.function.span,
            help="use --reference builtin",
        ) from None


def _upload(gpu: Any, variable: Variable, step: Step, data: Data) -> Any:
    if any(parameter.variable is variable for parameter in step.parameters):
        contents = parameter_bytes(variable, step.parameters, data.parameters)
    else:
        contents = data.buffers.get(variable.name, np.zeros(0, np.uint8))
    size = data.sizes.get(variable.name, step.sizes.get(variable.name, len(contents)))
    size = round_up(max(size, size_of(variable.type)), 16 if variable.space == "uniform" else 4)
    usage = "UNIFORM" if variable.space == "uniform" else "STORAGE|COPY_SRC"
    return gpu.create_buffer_with_data(data=fitted(contents, size).data, usage=usage)


def _dispatch(gpu: Any, shader: Shader, step: Step, buffers: Mapping[Variable, Any]) -> None:
    slots = {variable.slot: variable for variable in buffers if variable.slot is not None}
    layouts, groups = [], []
    for number in range(max((group for group, _ in slots), default=-1) + 1):
        members = [(binding, slots[group, binding]) for group, binding in slots if group == number]
        kinds = [
            {"binding": binding, "visibility": "COMPUTE", "buffer": {"type": _kind(variable)}}
            for binding, variable in members
        ]
        entries = [{"binding": at, "resource": {"buffer": buffers[each]}} for at, each in members]
        layouts.append(gpu.create_bind_group_layout(entries=kinds))
        groups.append(gpu.create_bind_group(layout=layouts[-1], entries=entries))
    # wgpu has the subgroup operations, but not yet the directive.
    module = gpu.create_shader_module(code=re.sub(r"\benable\s+subgroups\s*;", "", shader.text))
    # WebGPU knows an override that has an `@id` by that alone.
    constants = {
        override.name if override.id is None else str(override.id): float(value)
        for override, value in shader.overrides.items()
    }
    pipeline = gpu.create_compute_pipeline(
        layout=gpu.create_pipeline_layout(bind_group_layouts=layouts),
        compute={"module": module, "entry_point": step.entry.name, "constants": constants},
    )
    encoder = gpu.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    for number, group in enumerate(groups):
        compute.set_bind_group(number, group)
    compute.dispatch_workgroups(*step.dispatch)
    compute.end()
    gpu.queue.submit([encoder.finish()])


def _kind(variable: Variable) -> str:
    if variable.space == "uniform":
        return "uniform"
    return "storage" if variable.writable else "read-only-storage"
