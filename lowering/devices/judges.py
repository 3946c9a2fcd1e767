"""The real compilers and runtimes that profiles are checked against."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from lowering.devices.drift import Judge, taken_by_vela
from lowering.devices.probes import probe_graph, probes
from lowering.devices.profile import Profile
from lowering.emit import read, serialize
from lowering.graph.ir import Graph
from lowering.runtimes import interpreter
from lowering.runtimes.vela import run_vela

PROBE_SECONDS = 60
# The default allocator searches for minutes on many small tensors, and moves no op.
QUICK_VELA = ("--tensor-allocator", "LinearAlloc")


def judge_for(profile: Profile) -> Judge:
    """Raises if the tool fails the plainest model, so that its absence does not pass for drift."""
    vela = partial(vela_takes, config=profile.tool_config, flags=QUICK_VELA)
    judge = vela if profile.tool == "vela" else _runs
    judge(probe_graph(probes()[:1]))
    return judge


def vela_takes(graph: Graph, config: str, flags: Sequence[str] = ()) -> list[bool]:
    return taken_by_vela(graph, read(run_vela(serialize(graph), config, flags).model).graph)


def _runs(graph: Graph) -> list[bool]:
    feeds = {key: np.ones(tensor.shape, tensor.dtype) for key, tensor in graph.inputs.items()}
    interpreter.run(serialize(graph), feeds, timeout=PROBE_SECONDS)
    return [True] * len(graph.ops)
