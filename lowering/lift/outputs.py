"""An output is one more load: of every cell of the buffer, once the kernel has ended."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from grammar.diagnostics import Diagnostic
from grammar.types import size_of
from lowering.formula.core import bits
from lowering.formula.core.arrays import Computed, Input, Output
from lowering.formula.core.linear import combine, shifted, volume
from lowering.formula.core.logic import all_of, less, without
from lowering.formula.core.nodes import Field, Load
from lowering.formula.core.ranges import Range
from lowering.formula.core.rewrite import rebuild
from lowering.formula.core.terms import ZERO, Term, integer, variable, walk
from lowering.formula.indices.tabulate import extremes
from lowering.formula.output_axes import framed, without_spare_cells
from lowering.formula.reductions.linear_maps import as_linear_map
from lowering.formula.reductions.rerolling import as_function
from lowering.formula.simplify import Simplifier
from lowering.lift.lazy_loads import Resolver
from lowering.lift.machine.places import MissingSize
from lowering.lift.memory.accesses import Access
from lowering.lift.memory.carried import Closed
from lowering.lift.memory.versions import Store, Version, without_storage_tests

_MOST_INFERRED_CELLS = 1 << 28
_STORES_TO_COMPARE = 64


def cells_of(buffer: Input) -> int | None:
    return None if buffer.size is None else buffer.size // size_of(buffer.scalar)


def reach_of(accesses: Sequence[Access], buffer: Input, resolver: Resolver) -> Range | None:
    """The first and last cell that `accesses` may touch."""
    found = []
    for access in accesses:
        path = access.path if access.address.is_data else without_storage_tests(access.path)
        facts = resolver.no_facts.given(resolver(path))
        address = resolver(access.address, facts)
        if (reach := extremes(address, facts)) is None:
            continue
        if address.is_data:
            size = cells_of(buffer)
            if size is None and reach[1] > _MOST_INFERRED_CELLS:
                raise MissingSize(buffer.name, access.span)
            reach = (0, (size or reach[1] + 1) - 1)
        found.append(reach)
    return (min(low for low, _ in found), max(high for _, high in found)) if found else None


def _stores(version: Version) -> Iterator[Store]:
    while True:
        if isinstance(version, Closed):
            version = version.as_stores or version.head.previous
        elif isinstance(version, Store) and isinstance(rolled := version.rolled, Store):
            yield rolled
            version = rolled.previous
        else:
            return


def _units(version: Version, resolver: Resolver, count: int) -> list[int]:
    """The strides of the widest store. Cells counted in them need no division to find a writer.

    Like stores among many unlike ones are rolled together by chance, at strides that mean nothing.
    """
    stores = zip(_stores(version), range(_STORES_TO_COMPARE), strict=False)
    units = [store.inverse(resolver).units for store, _ in stores]
    if len({found[0] for found in units if found}) > 2:
        units = [found for found in units if found and found[0] and count % found[0] == 0]
    return list(max(units, key=lambda found: (found[:1], len(found)), default=()))


def output_of(
    version: Version, buffer: Input, writes: Sequence[Access], resolver: Resolver
) -> tuple[Output, list[Diagnostic]] | None:
    reach, size, span = reach_of(writes, buffer, resolver), cells_of(buffer), writes[-1].span
    if reach is None or reach[1] < 0 or size is not None and reach[0] >= size:
        return None
    warnings = []
    if reach[0] < 0 or size is not None and reach[1] >= size:
        message = (
            f"surplus invocations store outside `{buffer.name}`; the model leaves those stores out"
        )
        warnings.append(Diagnostic("warning", message, span, help="guard the store"))
    low, high = max(reach[0], 0), reach[1] if size is None else min(reach[1], size - 1)
    units = _units(version, resolver, high + 1 - low) or [1]
    row = max(units[0], 1)
    rows = (high - low) // row + 1
    start = low - low % row if low % row + high - low < rows * row else low
    length = rows * row if size is None else min(rows * row, size - start)
    parts = []
    for unit in (*units, 1):
        if length % unit == 0:
            parts.append((variable(length // unit), unit))
            length = unit
    value = version.at(combine(start, parts), is_result=True)
    frame, count = [axis for axis, _ in parts], high + 1 - start
    if count < volume(frame):  # the last tile is ragged: the frame may end with the last cell
        written = resolver.no_facts.given(less(combine(0, parts), integer(count)))
        axes, trimmed = framed(frame, resolver(value, written), resolver, count)
        frame, value = (list(axes), trimmed) if volume(axes) == count else (frame, value)
    axes, value = framed(frame, value, resolver)
    if size is None and count < volume(axes) and _reads_computed(value):
        cell = variable(count)  # a computed copy of the buffer ends with the last cell touched
        axes, value = framed((cell,), version.at(shifted(cell, start), is_result=True), resolver)
    elif count < volume(axes):
        axes, value = without_spare_cells(axes, value, resolver, count)
    kind: Literal["int", "float"] = "float" if buffer.scalar.is_float else "int"
    stores = itertools.islice(_stores(version), _STORES_TO_COMPARE)
    guards = ((store.place(resolver)[0], resolver(store.write.guard)) for store in stores)
    promised = all_of(*(without(whole, own) for whole, own in guards if not own.is_data))
    width = 8 * size_of(buffer.scalar)
    return Output(buffer, start, axes, value, width, kind, span, promised), warnings


def unpacked(output: Output, simplify: Simplifier) -> Output:
    """An output whose words are each packed from like values, as a tensor of those values."""
    value = output.value
    if output.width == 16 and output.kind == "float":
        return replace(output, value=_before_rounding(value))
    if value.op == "float_bits" and output.width == 32:
        return Output(
            output.buffer, output.start, output.axes, value.args[0], 32, "float", output.span
        )
    parts = bits.packed_parts(value) if value.op == "lin" and value.is_data else None
    if not parts or len(parts) not in (2, 4):
        return output
    width = 32 // len(parts)
    if [first for first, _ in parts] != list(range(0, 32, width)):
        return output
    cases = [_low_bits(part, width) for _, part in parts]
    is_half = all(case.op == "half_bits" for case in cases)
    cases, lane = [case.args[0] for case in cases] if is_half else cases, variable(len(cases))
    found = as_function(cases)
    if found is None and (mixed := as_linear_map(cases, (lane,))):
        found = lane, mixed
    if found is None:
        return output
    axes, value = framed((*output.axes, found[0]), found[1], simplify)
    assert volume(axes) == volume(output.axes) * len(parts)
    return Output(
        output.buffer,
        output.start * len(parts),
        axes,
        value,
        width,
        "float" if is_half else "int",
        output.span,
    )


def _before_rounding(value: Term) -> Term:
    """A store to an f16 cell rounds anyway."""
    if value.op == "select":
        return rebuild(value, (value.args[0], *map(_before_rounding, value.args[1:])))
    is_rounded = value.op == "from_half" and value.args[0].op == "half_bits"
    return value.args[0].args[0] if is_rounded else value


def _low_bits(part: Term, width: int) -> Term:
    """A narrow cell keeps only the low bits anyway."""
    return (
        part.args[0]
        if isinstance(part, Field) and (part.width, part.args[1]) == (width, ZERO)
        else part
    )


def _reads_computed(value: Term) -> bool:
    return any(
        isinstance(term, Load) and isinstance(term.cell.array, Computed) for term in walk(value)
    )
