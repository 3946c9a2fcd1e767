"""Chooses operations for a term, by its kind, and keeps what every choice needs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from grammar.diagnostics import Diagnostic, Span, Unsupported
from lowering.classify import reductions
from lowering.classify.elementwise import floats, integers
from lowering.classify.elementwise.activations import activation_of, parametric_relu
from lowering.classify.loops import Dependencies, Inside, lower_loop
from lowering.classify.movement.resampling import resampled
from lowering.classify.movement.scatters import scattered
from lowering.classify.movement.selects import lower_select
from lowering.classify.movement.views import view
from lowering.classify.names import Namer
from lowering.classify.tensors.labelled import Axes, Groups, Labelled, Layout
from lowering.classify.tensors.sources import Sources, as_cells
from lowering.classify.tensors.strides import fitted_range
from lowering.formula.core import bits
from lowering.formula.core.arrays import (
    Array,
    Cell,
    Computed,
    Final,
    Input,
    Mapped,
    Scattered,
    State,
    Unwritten,
)
from lowering.formula.core.linear import combine, exact_quotient, shifted, volume
from lowering.formula.core.nodes import Binder, Field, Load, Lookup, loads_of
from lowering.formula.core.rewrite import opened, transform
from lowering.formula.core.scalar import identity, select
from lowering.formula.core.terms import ZERO, Term, constant, node, real, variable, walk
from lowering.formula.indices.domain import Split, split_only
from lowering.formula.indices.tabulate import table_of
from lowering.formula.simplify import Simplifier
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor
from lowering.misses import Miss

MOST_ELEMENTS = 2**31 - 1
_COPIES_PER_TERM = 6
_DTYPES = {"float": "float32", "int": "int32", "bool": "bool"}
_LOGIC = {"and": "LOGICAL_AND", "or": "LOGICAL_OR"}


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
    loops_of: Dependencies = field(default_factory=Dependencies)
    misses: list[Miss] = field(default_factory=list)
    promises: dict[str, Diagnostic] = field(default_factory=dict)
    constants: dict[Term, bool] = field(default_factory=dict)
    spare_terms: int = 200


class Lowerer:
    """With `is_masked`, the result will be discarded at some indices, where it must not trap."""

    def __init__(self, builder: Builder, shared: Shared, inside: Inside | None = None) -> None:
        self.builder, self.layout, self.simplify = (
            builder,
            Layout(builder, shared.ranks),
            shared.simplify,
        )
        self._shared, self._inside = shared, inside
        self._values: dict[tuple[Term, bool], Labelled] = {}
        self._arrays: dict[Array, Tensor] = {}
        self._namer = Namer(shared.simplify)
        self.is_masked = False
        self._unmasked: Lowerer = self
        self.masked: Lowerer = copy.copy(self)
        self.masked.is_masked, self.masked.masked = True, self.masked

    def within(self, inside: Inside) -> Lowerer:
        return Lowerer(inside.builder, self._shared, inside)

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

    def prepared(self, term: Term) -> Term:
        """A root term, with its unwritten cells filled in and its idioms named."""

        def filled(part: Term) -> Term | None:
            if not isinstance(part, Load) or not isinstance(array := part.cell.array, Unwritten):
                return None if part.is_data else part
            if array.buffer not in self._shared.kept:
                return constant(0, part.kind)
            cell = Cell(array.buffer, part.cell.width, part.cell.kind, part.cell.signed)
            return bits.load(cell, part.args[0])

        whole = transform(term, filled)
        self._shared.spare_terms += _COPIES_PER_TERM * _size(whole)
        return self._namer(term if whole is term else self.simplify(whole), self.simplify.no_facts)

    def may_cut(self, term: Term) -> bool:
        """Each range of a select copies what it shares with the others, so nesting multiplies."""
        size = _size(term)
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

    def has_finite_weights(self, term: Term) -> bool:
        """Are all the constants that `term` loads finite, read or not?"""
        loads = (load for load in loads_of(term) if load.kind == "float")
        arrays = (self.cells(load).tensor.data for load in loads)
        return all(data is not None and np.isfinite(data).all() for data in arrays)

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
        splits, term = split_only(term, self.stand_in)
        lowerer = self if all(split.is_exact for split in splits) else self.masked
        value = lowerer.value(self.simplify(term) if splits else term)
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
        return self.builder.constant(self.layout.values(value, groups), name=value.tensor.name)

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

    def _lower(self, term: Term) -> Labelled:
        layout, op = self.layout, term.op
        if not term.is_data:
            axes = layout.in_order(term.free)
            return layout.constant(table_of(term, axes).astype(_DTYPES[term.kind]), axes)
        if self._inside and self._inside.loop not in self._shared.loops_of(term):
            outer = self._inside.outer
            hoisted = (outer.masked if self.is_masked else outer).value(term)
            return Labelled(self._inside.passed(hoisted.tensor), hoisted.axes)
        if term.kind == "float" and op != "load" and (found := activation_of(term)):
            value = floats.activate(self, found)
            return (
                value
                if found.scale == 1
                else layout.apply("MUL", value, self.value(real(found.scale)))
            )
        if term.kind == "float" and (parts := parametric_relu(term)) and self.is_constant(parts[1]):
            return layout.apply("PRELU", *map(self.value, parts))
        if term.kind == "float" and (image := resampled(self, term)):
            return image
        match term:
            case Load():
                return self._load(term)
            case Binder(op="reduce"):
                return reductions.lower_reduction(self, term)
            case Binder(op="argmax"):
                return reductions.lower_argmax(self, term)
            case Binder():
                return reductions.lower_softmax(self, term)
            case Lookup():
                values = self.builder.constant(term.table.values.astype(_DTYPES[term.kind]))
                return view(self.masked, values, term.args[0], "a constant array")
        match op:
            case "select":
                return lower_select(self, term)
            case "and" | "or":
                return functools.reduce(
                    functools.partial(layout.apply, _LOGIC[op]), map(self.masked.value, term.args)
                )
            case "not" if term.args[0].op == "eq":
                return layout.apply("NOT_EQUAL", *map(self.value, term.args[0].args))
            case "not":
                return layout.apply("LOGICAL_NOT", self.value(term.args[0]))
            case "ge0" | "eq0":
                return integers.comparison(self, term)
            case "to_float":
                return integers.to_float(self, term.args[0])
            case "from_bits":
                return layout.bitcast(self.value(term.args[0]), "float32")
            case "from_half":
                inner = term.args[0]
                half = (
                    layout.cast(self.value(inner.args[0]), "float16")
                    if inner.op == "half_bits"
                    else layout.bitcast(layout.cast(self.value(inner), "int16"), "float16")
                )
                return layout.cast(half, "float32")
        return (integers if term.kind == "int" else floats).arithmetic(self, term)

    def wide_reduction(self, term: Binder) -> Labelled:
        axes, (guard, body) = opened(term)
        masked = select(guard, body, identity(term.name, "int"))
        return reductions.over(self, term.name, integers.wide(self, masked), axes)

    # Arrays

    def _load(self, term: Load) -> Labelled:
        cell, address = term.cell, term.args[0]
        if exact_quotient(address, cell.width) is not None:
            return self.layout.cast(self.cells(term), _DTYPES[term.kind])
        half = Cell(cell.array, cell.width // 2, "int", False)  # not aligned: two halves
        word = combine(
            0,
            (
                (bits.load(half, address), 1),
                (bits.load(half, shifted(address, half.width)), 1 << half.width),
            ),
        )
        if cell.kind == "float":
            return self.value(
                bits.reinterpret("from_bits" if cell.width == 32 else "from_half", word)
            )
        return self.value(
            word
            if cell.width == 32 or not cell.signed
            else node(Field, (word, ZERO), cell.width, True)
        )

    def cells(self, load: Load) -> Labelled:
        """An aligned load, in the type in which it is stored."""
        cell = load.cell
        index = exact_quotient(load.args[0], cell.width)
        if index is None:
            return self.value(load)
        return view(self, self._flat(cell), index, cell.array.name)

    def _flat(self, cell: Cell) -> Tensor:
        inside = self._inside
        if inside and inside.loop not in self._shared.loops_of(cell.array):
            return inside.passed(inside.outer._flat(cell))
        if isinstance(cell.array, Computed):
            return as_cells(self.builder, self.array(cell.array), cell)
        return self._shared.sources.cells(cell)

    def array(self, array: Computed) -> Tensor:
        if array not in self._arrays:
            outer, self.builder.spans = self.builder.spans, (array.span,) if array.span else ()
            tensor = self._unmasked._computed(array)
            self._arrays[array] = self.builder.reshape(tensor, (tensor.size,))
            self.builder.spans = outer
        return self._arrays[array]

    def _computed(self, array: Computed) -> Tensor:
        match array:
            case Mapped():
                return self.laid_out(array.axes, array.value)
            case Scattered():
                return scattered(self, array)
            case Final():
                wanted = [state for state in self._shared.results if state.loop is array.state.loop]
                finals = lower_loop(self, wanted) if array.state not in self._arrays else {}
                self._arrays.update((state, tensor) for state, tensor in finals.items())
                return self._arrays[array.state]
        assert isinstance(array, State) and self._inside
        return self._inside.states[array]

    def laid_out(self, axes: Axes, term: Term) -> Tensor:
        """`term` at every point of `axes`, row by row."""
        self._shared.ranks.update((axis, position) for position, axis in enumerate(axes))
        return self.layout.spread(self.reframed(self.prepared(term)), axes)


def _size(term: Term) -> int:
    return sum(part.is_data for part in walk(term, into=lambda part: part.is_data))
