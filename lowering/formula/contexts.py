"""Where in a formula each load stands: the conditions under which its value matters."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from lowering.formula.core.arrays import Array, Final, Mapped, Scattered, State
from lowering.formula.core.linear import data_part, minus, shifted
from lowering.formula.core.logic import at_least_zero, negate
from lowering.formula.core.nodes import Binder, Lin, Load, loads_of
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.scalar import branches
from lowering.formula.core.terms import TRUE, Term

_MOST_CONTEXTS = 64


def definition(array: Array) -> list[tuple[Term, Term]]:
    """(term, the guard under which it matters) for each term that defines `array`."""
    match array:
        case Mapped():
            return [(array.value, TRUE)]
        case Scattered():
            stored = [(array.guard, TRUE), (array.address, array.guard), (array.value, array.guard)]
            return [*definition(array.base), *stored]
        case Final():
            return definition(array.state)
        case State() if array.initial and array.following and array.loop.condition:
            return [
                *definition(array.initial),
                *definition(array.following),
                (array.loop.condition, TRUE),
            ]
    return []


def loads_in(roots: Iterable[tuple[Term, Facts]]) -> Iterator[tuple[Load, Facts]]:
    """Each load that `roots` depend on, through computed arrays too, with what holds there."""
    stack = list(roots)[::-1]
    seen: set[tuple[Term, Facts]] = set()
    arrays: set[Array] = set()
    visits: Counter[Term] = Counter()
    while stack:
        term, facts = stack.pop()
        if not term.is_data or (term, facts) in seen or visits[term] >= _MOST_CONTEXTS:
            continue
        seen.add((term, facts))
        visits[term] += 1
        if isinstance(term, Load):
            yield term, facts
            if term.cell.array not in arrays:
                arrays.add(term.cell.array)
                stack += [
                    (part, facts.none().given(guard)) for part, guard in definition(term.cell.array)
                ]
        stack += reversed(list(operands(term, facts)))


def arrays_behind(roots: Iterable[Term]) -> dict[Array, list[Array]]:
    """Each array that `roots` depend on, with those that it reads itself."""
    sources: dict[Array, list[Array]] = {}
    pending = arrays_in(roots)
    while pending:
        if (array := pending.pop()) not in sources:
            sources[array] = arrays_in(term for term, _ in definition(array))
            pending += sources[array]
    return sources


def with_definitions(roots: Sequence[Term]) -> list[Term]:
    """`roots`, and the terms of each array that they depend on."""
    return [*roots, *(term for array in arrays_behind(roots) for term, _ in definition(array))]


def arrays_in_a_cycle(roots: Iterable[Term]) -> list[Array]:
    """Some that are defined in terms of each other. Within its loop, a state is simply given."""
    behind = arrays_behind(roots)
    sources = {array: read for array, read in behind.items() if not isinstance(array, State)}
    loops = {a: a.loop for a in behind if isinstance(a, State)}
    finals = {a: a.state.loop for a in behind if isinstance(a, Final)}
    for final, loop in finals.items():  # a loop gives all of its results together
        sources[final] = [
            x for a, its in (loops | finals).items() if its is loop for x in behind[a]
        ]
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as cycle:
        return cycle.args[1]
    return []


def arrays_in(terms: Iterable[Term]) -> list[Array]:
    return [term.cell.array for term in loads_of(*terms)]


def operands(term: Term, facts: Facts) -> Iterator[tuple[Term, Facts]]:
    """Each operand of `term`, with what holds wherever it matters."""
    first, *rest = term.args or (term,)
    if term.op == "select":
        yield first, facts
        yield from ((value, facts.given(test)) for test, value, _ in branches(term))
    elif isinstance(term, Binder):  # a sibling's facts may use the same names
        outer = facts.only(lambda fact: fact.free.isdisjoint(term.variables))
        yield from ((first, outer), (rest[0], outer.given(first)))
        yield from ((arg, facts) for arg in rest[1:])
    elif term.op in ("and", "or"):
        for part in term.args:
            others = [
                o if term.op == "and" else negate(o)
                for o in term.args
                if o is not part and (not o.is_data or o.op == "ge0" and not o.free)
            ]
            yield part, facts.given(*others)
    elif term.op == "ge0" and isinstance(first, Lin):  # its indices alone may settle it
        data = data_part(first)
        yield (
            first,
            facts.given(negate(at_least_zero(shifted(minus(first, data), bounds(data)[0])))),
        )
    else:
        yield from ((arg, facts) for arg in term.args)
