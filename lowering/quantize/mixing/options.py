"""The types that each op may have: those that LiteRT runs, and that keep it on its device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from lowering.graph.ir import Graph, Op
from lowering.graph.kinds import ARG_REDUCTIONS, COMPARISONS
from lowering.quantize.choice import Choice, Converted
from lowering.quantize.integers.operators import touches_reals

DeviceRanks = Callable[[Graph], Mapping[Op, int]]
"""For each op of a graph, the position of its device among those that the user prefers."""


def integer_options(graph: Graph, floating: Collection[Op], dtype: str) -> tuple[Choice, Choice]:
    """The narrowest choice and the widest. Comparisons were rewritten to suit `dtype` alone."""
    ops = [op for op in graph.ops if op not in floating and touches_reals(op)]
    fixed = frozenset(op for op in ops if op.kind in (*COMPARISONS, *ARG_REDUCTIONS))
    # A row of int4 weights must be whole bytes.
    int4 = frozenset(
        op
        for op in ops
        if op.kind == "FULLY_CONNECTED" and op.operands[0].data is None
        if op.operands[1].data is not None and op.operands[1].shape[1] % 2 == 0
    )
    least = fixed if dtype == "int16" else frozenset()
    return Choice(least, int4), Choice(least | (frozenset(ops) - fixed))


def on_devices(
    narrowest: Choice, widest: Choice, sketch: Callable[[Choice], Converted], ranks: DeviceRanks
) -> tuple[Choice, Choice]:
    """Without the types that would send an op to a later device than int8 does."""

    def ranked(choice: Choice) -> dict[Op, int]:
        converted = sketch(choice)
        by_result = {op.output: rank for op, rank in ranks(converted.graph).items()}
        return {
            op: by_result.get(converted.twins.get(op.output, op.output), 0)
            for op in widest.int16 | narrowest.int4
        }

    plain, wide, narrow = map(ranked, (Choice(narrowest.int16), widest, narrowest))
    return (
        Choice(narrowest.int16, frozenset(op for op in narrowest.int4 if narrow[op] <= plain[op])),
        Choice(frozenset(op for op in widest.int16 if wide[op] <= plain[op])),
    )
