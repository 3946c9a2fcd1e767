"""From a step's formulas to its graph. Steps that differ only in weights are classified once."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache

from lowering.classify import Fragment, classify
from lowering.compiler.steps.lifter import Lifted
from lowering.compiler.steps.weight_shapes import check_weight_shape, pitches_read
from lowering.formula.budget import Budget
from lowering.link.dataflow import Bound, Dataflow


class Classifier:
    """A `budget` is for all steps together."""

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        self._fragments: dict[Hashable, Fragment] = {}
        self._pitches = cache(lambda lifted: pitches_read(lifted.formulas))

    def fragment(self, lifted: Lifted, bound: Bound, flow: Dataflow, position: int) -> Fragment:
        for name, piece in bound.weights.items():
            check_weight_shape(flow, position, name, piece, self._pitches(lifted).get(name, ()))
        constants = {name: flow.bytes_of(piece) for name, piece in bound.weights.items()}
        sizes = tuple((name, data.size) for name, data in constants.items())
        key = lifted, bound.keep, sizes, *bound.shapes.items()
        known = self._fragments.get(key)
        if fragment := known.with_constants(constants) if known and constants else known:
            return fragment
        self._fragments[key] = classify(
            lifted.formulas,
            constants=constants,
            keep=bound.keep,
            shapes=bound.shapes,
            budget=self._budget,
        )
        return self._fragments[key]
