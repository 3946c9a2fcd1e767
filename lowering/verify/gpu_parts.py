"""Pairs a model's outputs with what wgpu gives for the same data."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from grammar.diagnostics import BadInput
from lowering.verify import gpu
from lowering.verify.executor.run import Data, Kernel, Outcome
from lowering.verify.ports import NO_BYTES, cells_of, fitted, scalars_at
from lowering.verify.tolerance import Part


def gpu_parts(
    shader: gpu.Shader,
    kernel: Kernel,
    data: Data,
    outcome: Outcome,
    outputs: Mapping[str, np.ndarray],
    kept: Collection[str],
) -> list[Part]:
    """Every cell of each written buffer, but those that the executor's `outcome` has undefined."""
    wanted = kernel.step.subgroup_size if kernel.flow.uses_subgroups else None
    if wanted is not None and wanted != gpu.subgroup_size():
        raise BadInput(
            f"wgpu's device has subgroups of {gpu.subgroup_size()}, not {wanted}",
            help="use --reference builtin",
        )
    buffers = dict(data.buffers)
    for written in outcome.written:
        name = written.buffer
        end = (int(written.cells.max(initial=-1)) + 1) * written.values.itemsize
        before = buffers.get(name, NO_BYTES)
        buffers[name] = fitted(before, max(end, len(before), len(outputs.get(name, NO_BYTES))))
    results = gpu.run_on_gpu(shader, kernel.step, replace(data, buffers=buffers))
    parts = []
    for written in outcome.written:
        name, dtype = written.buffer, written.values.dtype
        after, output = results[name], outputs.get(name, NO_BYTES)
        cells = np.arange(len(after) // dtype.itemsize)
        cells = cells[cells_of(kernel.flow.types[name], written.scalar, len(after))]
        cells = np.setdiff1d(cells, written.cells[written.causes != 0], assume_unique=True)
        expected = scalars_at(after, dtype, cells)
        untouched = expected == scalars_at(buffers[name], dtype, cells)
        untouched &= ~np.isin(cells, written.cells)
        expected[untouched & (name not in kept)] = 0
        inside = ~untouched | (cells < len(output) // dtype.itemsize)
        got = scalars_at(output, dtype, cells[inside])
        parts.append(Part(name, cells[inside], expected[inside], got))
    return parts
