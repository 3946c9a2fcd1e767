"""Short ways to make a step from WGSL, and to run it without the compiler."""

import numpy as np
import pytest

from grammar.diagnostics import BadInput
from grammar.frontend import load
from grammar.specialize import specialize
from lowering.launch.parameters import named_fields, with_value
from lowering.launch.step import Step
from lowering.verify import gpu
from lowering.verify.executor.run import Data, Kernel
from lowering.verify.ports import raw

IDS = """@builtin(global_invocation_id) global: vec3u, @builtin(local_invocation_index) t: u32,
    @builtin(workgroup_id) group: vec3u"""


def wgsl(body, buffers="x y!", size=8, more=""):
    """`buffers` is like "x:u32 y!": f32 unless said, writable with "!". `i` is the global id.

    The body starts on line 1 of its own, so that tests can name its lines.
    """
    text = f"@compute @workgroup_size({size}) fn main({' '.join(IDS.split())}) {{ let i = global.x;"
    text = f"enable f16; {text} {body}\n}}\n{more}\n"
    for slot, spec in enumerate(buffers.split()):
        name, _, element = spec.rstrip("!").partition(":")
        access = "read_write" if spec.endswith("!") else "read"
        text += f"@group(0) @binding({slot}) var<storage, {access}> {name}: "
        text += f"array<{element or 'f32'}>;\n"
    return text


def step_of(text, workgroups=(1,), sizes=None, params=None, dynamic=None, subgroup_size=None):
    """`sizes` are in bytes. A uniform field that `params` lacks is open."""
    entry = specialize(load(text, "k.wgsl").entry_points[0], {})
    parameters = []
    for field in named_fields([v for v in entry.variables if v.space == "uniform"]):
        value = (params or {}).get(field.name, field.name)
        parameters += with_value(field, (value,), dynamic or {})
    dispatch = (*workgroups, 1, 1)[:3]
    return Step(entry, dispatch, tuple(parameters), sizes or {}, subgroup_size)


def data_of(arrays):
    buffers = {name: raw(values) for name, values in arrays.items()}
    return Data(buffers, sizes={name: len(contents) for name, contents in buffers.items()})


def execute(text, workgroups=(1,), subgroup_size=None, **arrays):
    """The arrays after the executor has run the whole dispatch, which must be well defined."""
    data = data_of(arrays)
    outcome = Kernel(step_of(text, workgroups, subgroup_size=subgroup_size)).run(data)
    assert not outcome.faults and not outcome.stalled
    return {
        name: bytes_after(outcome, name, data.buffers[name])
        .view(values.dtype)
        .reshape(values.shape)
        for name, values in arrays.items()
    }


def require_wgpu():
    try:
        missing = set(gpu.FEATURES) - gpu.device().features
    except BadInput as error:
        pytest.skip(str(error))
    if missing:
        pytest.skip(f"the device lacks {missing}")


def execute_on_gpu(text, workgroups=(1,), **arrays):
    require_wgpu()
    after = gpu.run_on_gpu(gpu.Shader(text), step_of(text, workgroups), data_of(arrays))
    return {
        name: contents[: arrays[name].nbytes].view(arrays[name].dtype).reshape(arrays[name].shape)
        for name, contents in after.items()
    }


def zeros(count, dtype=np.float32):
    return np.zeros(count, dtype)


def bytes_after(outcome, buffer, before):
    """The bytes `before`, with what a run wrote over them."""
    after = np.pad(before, (0, -len(before) % 4))
    for written in outcome.written:
        if written.buffer == buffer:
            after.view(written.values.dtype)[written.cells] = written.values
    return after[: len(before)]
