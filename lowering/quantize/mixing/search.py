"""Finds the cheapest choice of types that meets a target of accuracy.

At a given price of noise, the best choice is a minimum cut: a narrow op pays for its noise, a wide
one for its work, and each edge between the two kinds for a QUANTIZE. Raising the price gives a
ladder of choices, from the narrowest to the widest. The predicted noise says which rung to try,
and a run of that model on calibration samples corrects the prediction, a few times over.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lowering.emit import serialize
from lowering.graph.ir import Graph, Op
from lowering.quantize.choice import Choice
from lowering.quantize.figures import EXACT_DECIBELS, Tally, encoded
from lowering.quantize.integers.operators import real_operands
from lowering.quantize.mixing.cut import source_side
from lowering.quantize.mixing.noise import Noise
from lowering.quantize.observing.parts import Part
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.sensitivity import MULTIPLY_ADDS_PER_BYTE, multiply_adds
from lowering.runtimes.interpreter import Session

# The trials see samples that chose the scales, and new data does a little worse.
MARGIN_DECIBELS = 0.5
# int4 weights were rounded to suit those very samples, and make this much more noise on others.
INT4_EXCESS = 0.5
# A model that passes by no more than this is not worth another trial.
CLOSE_DECIBELS = 1.0
MOST_TRIALS = 5
TRIAL_SAMPLES = 13
RUNGS_PER_DOUBLING, MOST_RUNGS = 2, 64
WIDE, NARROW = -1, -2


def ladder(
    graph: Graph, noise: Noise, narrowest: Choice, widest: Choice, target: float
) -> list[Choice]:
    """The choices between the two, each of which is the best at some price of noise."""
    free = [op for op in graph.ops if op in widest.int16 - narrowest.int16]
    costs = {op: _cost_of_widening(op) for op in free}
    savings = {op: MULTIPLY_ADDS_PER_BYTE * op.operands[1].size / 2 for op in narrowest.int4}
    amounts = [*costs.values(), *savings.values()]
    if not amounts or not noise.of(narrowest):
        return list(dict.fromkeys([narrowest, widest]))
    # From where nothing is worth its cost, to where a hundredth of the noise allowed is worth all.
    lowest = min(amounts) / noise.of(narrowest)
    highest = max(100 * sum(amounts) / _ratio(target), 2 * lowest)
    count = min(int(RUNGS_PER_DOUBLING * math.log2(highest / lowest)), MOST_RUNGS)
    choices = [
        Choice(
            narrowest.int16 | _worth_widening(graph, noise, costs, narrowest, price),
            frozenset(op for op in savings if noise.int4.get(op, 0) * price < savings[op]),
        )
        for price in np.geomspace(lowest, highest, count).tolist()
    ]
    return list(dict.fromkeys([narrowest, *choices, widest]))


def _ratio(decibels: float) -> float:
    return 10 ** (-min(max(decibels, -EXACT_DECIBELS), EXACT_DECIBELS) / 10)


def _cost_of_widening(op: Op) -> float:
    """In multiply-adds. An int16 product takes twice as long, and all else is moving bytes."""
    moved = [t for t in real_operands(op) if t.data is None or not multiply_adds(op)]
    size = 0 if op.kind == "RESHAPE" else sum(t.size for t in (*moved, *op.outputs))
    return 1 + multiply_adds(op) + MULTIPLY_ADDS_PER_BYTE * size


def _worth_widening(
    graph: Graph, noise: Noise, costs: Mapping[Op, float], narrowest: Choice, price: float
) -> frozenset[Op]:
    """`costs` has the ops that may go either way."""
    nodes = {op: WIDE if op in narrowest.int16 else NARROW for op in graph.ops}
    nodes |= {op: number for number, op in enumerate(costs)}
    capacities: dict[tuple[int, int], float] = defaultdict(float)
    for op, cost in costs.items():
        capacities[WIDE, nodes[op]] += price * noise.int8.get(op, 0)
        capacities[nodes[op], NARROW] += cost
    for (maker, reader), added in noise.narrowing.items():
        conversion = 3 * MULTIPLY_ADDS_PER_BYTE * maker.output.size
        capacities[nodes[maker], nodes[reader]] += conversion + price * added
        capacities[nodes[reader], nodes[maker]] += conversion
    wide = source_side(capacities, WIDE, NARROW)
    return frozenset(op for op in costs if nodes[op] in wide)


def cheapest(
    choices: Sequence[Choice], noise: Noise, score: Callable[[Choice], float], target: float
) -> Choice:
    """The first rung that passes, as far as a few trials can tell; or else the last."""
    goal, predicted = target + MARGIN_DECIBELS, [noise.of(choice) for choice in choices]
    failing, passing = -1, len(choices) - 1
    # For each rung that was tried, the noise that was predicted, and that which was measured.
    tried: dict[int, tuple[float, float]] = {}
    for _ in range(MOST_TRIALS):
        if passing - failing <= 1:
            break
        allowed = _allowed([tried[at] for at in (failing, passing) if at in tried], goal)
        untried = range(failing + 1, passing)
        rung = next((at for at in untried if predicted[at] <= allowed), untried[-1])
        of_int4 = sum(noise.int4.get(op, 0) for op in choices[rung].int4) / (predicted[rung] or 1)
        found = score(choices[rung]) - 10 * math.log10(1 + INT4_EXCESS * of_int4)
        tried[rung] = predicted[rung], _ratio(found)
        failing, passing = (failing, rung) if found >= goal else (rung, passing)
        if goal <= found <= goal + CLOSE_DECIBELS:
            break
    return choices[passing]


def _allowed(known: Sequence[tuple[float, float]], goal: float) -> float:
    """The predicted noise at which the measured one should just pass."""
    wanted = _ratio(goal + CLOSE_DECIBELS / 2)
    if len(known) == 2:
        predicted, measured = zip(*reversed(known), strict=True)
        return float(np.interp(wanted, measured, predicted))
    return known[0][0] * wanted / known[0][1] if known else wanted


class Scorer:
    """The typical figure of a model's worst output or part, on some calibration samples."""

    def __init__(self, graph: Graph, samples: Samples, parts: Mapping[str, Sequence[Part]]) -> None:
        self._graph, self._parts, self._samples = graph, parts, samples.at_most(TRIAL_SAMPLES)
        with Session(serialize(graph)) as session:
            self._expected = [session.run(feeds) for feeds in self._samples]

    def __call__(self, graph: Graph) -> float:
        tally = Tally(self._graph, self._parts)
        with Session(serialize(graph)) as session:
            for expected, feeds in zip(self._expected, self._samples, strict=True):
                tally.add(0, expected, session.run(encoded(feeds, graph)), graph)
        found = (each.weakest_part[1] for each in tally.figures().values() if each)
        return min(found, default=EXACT_DECIBELS)
