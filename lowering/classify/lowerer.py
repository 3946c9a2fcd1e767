"""Instruction selection: chooses the rule that lowers each term, by its kind."""

from __future__ import annotations

import functools

from lowering.classify import extrema, reductions
from lowering.classify.context import Lowerer, Shared, data_size
from lowering.classify.elementwise import floats, integers
from lowering.classify.loops import Dependencies, Inside, lower_loop
from lowering.classify.movement.resampling import resampled
from lowering.classify.movement.scatters import scattered
from lowering.classify.movement.selects import lower_select
from lowering.classify.movement.views import view
from lowering.classify.packed.lookups import looked_up
from lowering.classify.packed.matrices import packed_blocks
from lowering.classify.sum_contexts import SumContexts
from lowering.classify.summing.split_products import joined_product
from lowering.classify.tensors.labelled import KINDS, Axes, Labelled
from lowering.classify.tensors.sources import as_cells
from lowering.formula.core import bits
from lowering.formula.core.arrays import (
    Array,
    Cell,
    Computed,
    Final,
    Mapped,
    Scattered,
    State,
    Unwritten,
)
from lowering.formula.core.linear import combine, exact_quotient, shifted
from lowering.formula.core.nodes import Binder, Field, Load, Lookup
from lowering.formula.core.rewrite import transform
from lowering.formula.core.terms import ZERO, Term, constant, node, real, walk
from lowering.formula.indices.tabulate import table_of
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor

_COPIES_PER_TERM = 6
_DTYPES = {"float": "float32", "int": "int32", "bool": "bool"}


class Selector(Lowerer):
    """Lowers the main graph, or the condition or body of the loop that it is `inside`."""

    def __init__(
        self,
        builder: Builder,
        shared: Shared,
        inside: Inside | None = None,
        outer: Selector | None = None,
    ) -> None:
        self._inside, self._outer, self._unmasked = inside, outer or self, self
        self._loops_of: Dependencies = outer._loops_of if outer else Dependencies()
        self._arrays: dict[Array, Tensor] = {}
        self._with_contexts = SumContexts()
        super().__init__(builder, shared)

    def _within(self, inside: Inside) -> Lowerer:
        return Selector(inside.builder, self._shared, inside, self)

    def prepared(self, term: Term) -> Term:
        def filled(part: Term) -> Term | None:
            if not isinstance(part, Load) or not isinstance(array := part.cell.array, Unwritten):
                return None if part.is_data else part
            if array.buffer not in self._shared.kept:
                return constant(0, part.kind)
            cell = Cell(array.buffer, part.cell.width, part.cell.kind, part.cell.signed)
            return bits.load(cell, part.args[0])

        whole = transform(term, filled)
        self._shared.spare_terms += _COPIES_PER_TERM * data_size(whole)
        term = term if whole is term else self.simplify(whole)
        return self._with_contexts(term, self.simplify.no_facts)

    def _has_resize(self, term: Term, is_view: bool) -> bool:
        """A resize needs its axes whole. A lone load that `is_view` once split is no resize."""
        for part in walk(term, into=lambda part: not isinstance(part, Binder | Load)):
            is_filter = part.op == "add" or not is_view
            if part.kind == "float" and is_filter and (image := resampled(self, part)):
                self._values[part, self.is_masked] = image
                return True
        return False

    def _lower(self, term: Term) -> Labelled:
        layout, op = self.layout, term.op
        if not term.is_data:
            axes = layout.in_order(term.free)
            return layout.constant(table_of(term, axes).astype(_DTYPES[term.kind]), axes)
        if self._inside and self._inside.loop not in self._loops_of(term):
            hoisted = (self._outer.masked if self.is_masked else self._outer).value(term)
            return Labelled(self._inside.passed(hoisted.tensor), hoisted.axes)
        for rule in (resampled, looked_up, joined_product) if term.kind == "float" else ():
            if whole := rule(self, term):
                return whole
        match term:
            case Load():
                return self._load(term)
            case Binder(op="reduce"):
                return reductions.lower_reduction(self, term)
            case Binder(op="argmax"):
                return extrema.lower_argmax(self, term)
            case Binder():
                return extrema.lower_sorted(self, term)
            case Lookup():
                values = self.builder.constant(term.table.values.astype(_DTYPES[term.kind]))
                return view(self.masked, values, term.args[0], "a constant array")
        match op:
            case "context":  # left over, where a sum's body was lowered in parts
                return self.value(real(1))
            case "select":
                return lower_select(self, term)
            case "and" | "or":
                parts = map(self.masked.value, term.args)
                return functools.reduce(functools.partial(layout.apply, KINDS[op]), parts)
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
        cell = load.cell
        index = exact_quotient(load.args[0], cell.width)
        if index is None:
            return self.value(load)
        return view(self, self._flat(cell), index, cell.array.name)

    def _flat(self, cell: Cell) -> Tensor:
        inside = self._inside
        if inside and inside.loop not in self._loops_of(cell.array):
            return inside.passed(self._outer._flat(cell))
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
                finals = (
                    lower_loop(self, wanted, self._within)
                    if array.state not in self._arrays
                    else {}
                )
                self._arrays.update((state, tensor) for state, tensor in finals.items())
                return self._arrays[array.state]
        assert isinstance(array, State) and self._inside
        return self._inside.states[array]

    def laid_out(self, axes: Axes, term: Term) -> Tensor:
        """`term` at every point of `axes`, row by row."""
        self._shared.ranks.update((axis, position) for position, axis in enumerate(axes))
        term = self.prepared(term)
        return self.layout.spread(packed_blocks(self, term, axes) or self.reframed(term), axes)
