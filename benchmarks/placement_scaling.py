"""How the time to place a graph grows with its size.

    python benchmarks/placement_scaling.py

The graph is a seeded random one of five kinds of op, which land on three devices.
"""

from __future__ import annotations

import random
import time
import timeit
from functools import partial

from lowering.devices.fit import fit
from lowering.devices.placement import place
from lowering.devices.report import placement_report
from lowering.devices.targets import Targets, resolve_targets
from lowering.graph.ir import Graph, Op, Tensor

OPERANDS = {"ADD": 2, "MUL": 2, "SQUARE": 1, "SIN": 1, "CEIL": 1}
SIZES = (500, 5000)


def random_graph(size: int) -> Graph:
    choose, tensors, ops = random.Random(0).choice, [Tensor((8, 16), "float32")], []
    for _ in range(size):
        kind = choose(list(OPERANDS))
        operands = (tensors[-1], choose(tensors))[: OPERANDS[kind]]
        tensors.append(Tensor((8, 16), "float32"))
        ops.append(Op(kind, operands, (tensors[-1],)))
    return Graph({"x": tensors[0]}, {"y": tensors[-1]}, tuple(ops))


def whole_stage(graph: Graph, targets: Targets) -> object:
    return placement_report(fit(graph, targets).placement)


def main() -> None:
    targets = resolve_targets(["mediatek,gpu"])
    for name, work in (("placement", place), ("with rewrites and report", whole_stage)):
        runs = [partial(work, random_graph(size), targets) for size in SIZES]
        small, large = (min(timeit.repeat(run, timer=time.process_time, number=1)) for run in runs)
        print(
            f"{name}: {SIZES[0]} ops {small * 1000:.0f} ms, {SIZES[1]} ops {large * 1000:.0f} ms, "
            f"{large / small:.1f} times"
        )


if __name__ == "__main__":
    main()
