"""What every lowering rule works with: the graph being built, and the tensor of each term."""

from __future__ import annotations

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from grammar.diagnostics import Diagnostic, Span, Unsupported
from lowering.classify.tensors.labelled import Groups, Labelled, Layout
from lowering.classify.tensors.sources import Sources
from lowering.classify.tensors.strides import fitted_range
from lowering.formula.core.arrays import Computed, Input, State
from lowering.formula.core.linear import volume
from lowering.formula.core.nodes import Load, loads_of
from lowering.formula.core.terms import TRUE, Term, variable, walk
from lowering.formula.indices.domain import Split, split_only
from lowering.formula.simplify import Simplifier
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor
from lowering.misses import Miss

MOST_ELEMENTS = 2**31 - 1


@dataclass
class Shared:
    """What all the graphs of one fragment have in common. `results` are the loop states in use.

    `stepped` are the kinds of term that some rounding or comparison depends on.
    `spare_terms` is how many more may be copied by cutting a select into its ranges.
    """

    sources: Sources
    kept: Collection[Input]
    results: Sequence[State]
    simplify: Simplifier
    stepped: Collection[str]
    ranks: dict[Term, float] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)
    promises: dict[str, Diagnostic] = field(default_factory=dict)
    constants: dict[Term, bool] = field(default_factory=dict)
    coded: dict[Term, bool] = field(default_factory=dict)
    spare_terms: int = 200


class Lowerer(ABC):
    """Rules ask it for the tensors of their operands, and `lowerer.py` chooses a rule for each.

    With `is_masked`, the result will be discarded at some indices, where it must not trap.
    """

    def __init__(self, builder: Builder, shared: Shared) -> None:
        self.builder, self.simplify, self._shared = builder, shared.simplify, shared
        self.layout = Layout(builder, shared.ranks)
        self._values: dict[tuple[Term, bool], Labelled] = {}
        self.is_masked = False
        self.promised = TRUE  # of the positions at which the output in hand is written
        self.masked = copy.copy(self)
        self.masked.is_masked, self.masked.masked = True, self.masked

    @abstractmethod
    def prepared(self, term: Term) -> Term:
        """A root term, ready to lower: its unwritten cells are filled in."""

    @abstractmethod
    def _lower(self, term: Term) -> Labelled: ...

    @abstractmethod
    def _has_resize(self, term: Term, is_view: bool) -> bool: ...

    @abstractmethod
    def cells(self, load: Load) -> Labelled:
        """An aligned load, in the type in which it is stored."""

    @abstractmethod
    def array(self, array: Computed) -> Tensor: ...

    # Remarks

    @property
    def _span(self) -> Span | None:
        return next(iter(self.builder.spans), None)

    def miss(self, key: str, fallback: str, reason: str) -> None:
        miss = Miss(key, fallback, reason, self._span)
        if miss not in self._shared.misses:
            self._shared.misses.append(miss)

    def promise(self, text: str) -> None:
        message = f"the caller promises that {text}"
        self._shared.promises.setdefault(text, Diagnostic("info", message, self._span))

    # Terms

    def may_cut(self, term: Term) -> bool:
        """Each range of a select copies what it shares with the others, so nesting multiplies."""
        size = data_size(term)
        if size > self._shared.spare_terms:
            return False
        self._shared.spare_terms -= size
        return True

    def is_constant(self, term: Term) -> bool:
        known = self._shared.constants
        if term.is_data and term not in known:
            is_weight = not isinstance(term, Load) or self._shared.sources.is_constant(
                term.cell.array
            )
            known[term] = is_weight and all(self.is_constant(arg) for arg in term.args)
        return not term.is_data or known[term]

    def constant_bits(self, load: Load) -> int:
        """The size of the weight that `load` reads, or 0 if it reads something else."""
        return self._shared.sources.constant_bits(load.cell.array)

    def weight(self, load: Load) -> Tensor:
        """The bytes of the weight that `load` reads."""
        assert isinstance(load.cell.array, Input)
        return self._shared.sources.weight(load.cell.array)

    def reads_codes(self, term: Term) -> bool:
        """Does it load integers from a weight?"""
        known = self._shared.coded
        if term.is_data and term not in known:
            is_code = isinstance(term, Load) and term.kind == "int" and self.constant_bits(term) > 0
            known[term] = is_code or any(map(self.reads_codes, term.args))
        return term.is_data and known[term]

    def has_finite_weights(self, term: Term) -> bool:
        """Are all the constants that `term` loads finite, read or not?"""
        loads = (load for load in loads_of(term) if load.kind == "float")
        return all(self.builder.derive(_is_finite, self.cells(load).tensor) for load in loads)

    def is_stepped(self, term: Term) -> bool:
        """May a sum or a logarithm be rounded or compared later, so that its last bit counts?"""
        return term.op in self._shared.stepped

    def name_of(self, term: Term) -> str:
        return next((part.cell.array.name for part in loads_of(term)), "")

    def stand_in(self, axis: Term, size: int) -> Term:
        """A new axis that takes the place of `axis` in the order of axes."""
        fresh = variable(size)
        if axis in self._shared.ranks and fresh.op == "var":
            self._shared.ranks[fresh] = self._shared.ranks[axis]
        return fresh

    def reframed(self, term: Term) -> Labelled:
        """`value`, for a term whose divisions may go away if some of its axes are split."""
        splits, split = split_only(term, self.stand_in)
        if splits and self._has_resize(term, all(each.is_exact for each in splits)):
            return self.value(term)
        lowerer = self if all(each.is_exact for each in splits) else self.masked
        value = lowerer.value(self.simplify(split) if splits else term)
        return functools.reduce(self.rejoined, reversed(splits), value)

    def rejoined(self, value: Labelled, split: Split) -> Labelled:
        own = (split.outer, split.inner)
        at = next((n for n, axis in enumerate(value.axes) if axis in own), None)
        if at is None:
            return value
        before, after = value.axes[:at], [axis for axis in value.axes[at:] if axis not in own]
        tensor = self.layout.spread(value, (*before, *own, *after))
        if not split.is_exact:
            rows, start = (volume(before), volume((*own, *after))), split.offset * volume(after)
            end = start + volume((split.axis, *after))
            tensor = fitted_range(self.builder, self.builder.reshape(tensor, rows), start, end)
        return Labelled(tensor, (*before, split.axis, *after))

    def constant(self, value: Labelled, groups: Groups) -> Tensor:
        """`Layout.grouped`, with a constant written out in full, as weights must be."""
        if not value.is_constant:
            return self.layout.grouped(value, groups)

        def written_out(builder: Builder, tensor: Tensor) -> Tensor:
            values = Layout(builder, {}).values(Labelled(tensor, value.axes), groups)
            return builder.constant(values, name=tensor.name)

        return self.builder.derive(written_out, value.tensor)

    def value(self, term: Term) -> Labelled:
        key = (term, self.is_masked and term.is_data)
        if key not in self._values:
            if volume(term.free) > MOST_ELEMENTS:
                raise Unsupported(
                    f"this needs a tensor of {volume(term.free):,} elements; "
                    f"the limit is {MOST_ELEMENTS:,}",
                    term.span or self._span,
                )
            outer = self.builder.spans
            self.builder.spans = (term.span,) if term.span else outer
            self._values[key] = self._lower(term)
            self.builder.spans = outer
        return self._values[key]


def data_size(term: Term) -> int:
    return sum(part.is_data for part in walk(term, into=lambda part: part.is_data))


def _is_finite(_: Builder, tensor: Tensor) -> bool:
    return tensor.data is not None and bool(np.isfinite(tensor.data).all())
