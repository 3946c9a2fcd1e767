"""Which entry points of one file become one model."""

from __future__ import annotations

from dataclasses import replace

from lowering.fuse.naming import is_epilogue
from lowering.launch.pipeline import Pipeline
from lowering.link.program import Lowered


def fused_groups(pipeline: Pipeline, steps: list[Lowered]) -> list[Pipeline]:
    """`steps` are the entry points of `pipeline`, each lowered alone."""
    starts = [
        index
        for index, step in enumerate(steps)
        if not index or not is_epilogue(steps[index - 1].fragment.graph, step.fragment.graph)
    ]
    groups = []
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
        group = replace(pipeline, commands=pipeline.commands[start:end])
        wanted = {name for step in steps[end:] for name in step.lifted.buffers_read}
        groups.append(replace(group, needed=tuple(sorted(wanted))))
    return groups
