"""How far a formula reads into each input, and whether it reads outside one."""

from __future__ import annotations

from collections.abc import Iterable

from grammar.diagnostics import UndefinedResult
from lowering.formula.contexts import loads_in
from lowering.formula.core.arrays import Input
from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.linear import linear, shifted
from lowering.formula.core.logic import all_of, at_least_zero, negate
from lowering.formula.core.nodes import Div, Load
from lowering.formula.core.ranges import INT32, Facts, Range, bounds
from lowering.formula.core.terms import Term
from lowering.formula.indices.tabulate import extremes, witness
from lowering.lift.machine.places import MissingSize

_LARGEST_INFERRED_BYTES = 1 << 30


def touched(roots: Iterable[tuple[Term, Facts]]) -> dict[Input, Range]:
    """The bytes of each input, from the first to the last that may be read."""
    found: dict[Input, Range] = {}
    for load, facts in loads_in(roots):
        array = load.cell.array
        if isinstance(array, Input) and (read := _bytes(load, array, facts)):
            first, end = found.get(array, read)
            found[array] = min(first, read[0]), max(end, read[1])
    return found


def _bytes(load: Load, array: Input, facts: Facts) -> Range | None:
    address, width = load.args[0], load.cell.width
    reach = extremes(address, facts.about(address) if address.free else facts)
    if reach is None:
        return None
    end = -(-(reach[1] + width) // 8)
    if not address.is_data and not any(
        fact.is_data and not fact.free.isdisjoint(address.free) for fact in facts.items
    ):
        if reach[0] < 0:
            _refuse_if(negate(at_least_zero(address)), load, facts, "a negative index")
        if array.size is not None and end > array.size:
            past = f"an index past its {array.size * 8 // width} elements"
            _refuse_if(
                at_least_zero(shifted(address, width - 1 - 8 * array.size)), load, facts, past
            )
    is_endless = end > _LARGEST_INFERRED_BYTES or _follows_any_word(address, reach)
    if array.size is None and address.is_data and is_endless:
        raise MissingSize(array.name, load.span)
    return max(reach[0] // 8, 0), max(min(end, array.size or end), width // 8, 1)


def _follows_any_word(address: Term, reach: Range) -> bool:
    """As in `blocks[cell / 256]`, where nothing but its type bounds `cell`."""
    for atom, k in linear(address)[1].items():
        if isinstance(atom, Div) and atom.is_data and k > 0:
            low, high = bounds(atom.args[0])
            if high - low >= INT32[1] and reach[1] - reach[0] >= k * (INT32[1] // atom.divisor):
                return True
    return False


def _refuse_if(outside: Term, load: Load, facts: Facts, what: str) -> None:
    point = witness(all_of(outside, *(fact for fact in facts.ordered if not fact.is_data)))
    if point is not None:
        address = load.args[0]
        index = int(Evaluator(dict.fromkeys(address.free, 0) | point)(address)) // load.cell.width
        raise UndefinedResult(
            f"out of bounds: a value read from `{load.cell.array.name}` at {what} "
            f"reaches an output (for example at index {index})",
            load.span,
            help="guard the read, or check the sizes and the dispatch",
        )
