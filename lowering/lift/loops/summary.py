"""A loop whose body runs once, on a counter that stands for every turn."""

from __future__ import annotations

import functools

from grammar import ir
from lowering.formula.core.linear import minus, plus, scaled
from lowering.formula.core.logic import all_of
from lowering.formula.core.rewrite import Substitution, substitute
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import ZERO, Integer, Term, variable
from lowering.formula.indices.counting import interval
from lowering.lift.lazy_loads import Turn, lazy, no_known_reduction
from lowering.lift.loops.plan import MOST_UNROLLED_TURNS, Plan
from lowering.lift.loops.promotion import has_contested_store, is_rewritten, solve_promoted
from lowering.lift.loops.shapes import Shape
from lowering.lift.loops.turns import assign, run_turn_to_its_end, scalars_of
from lowering.lift.machine.machine import Machine
from lowering.lift.memory.accesses import Repeat
from lowering.lift.memory.carried import Closed, Head
from lowering.lift.recurrences.slots import Slot, Update, reduced
from lowering.lift.recurrences.solving import solve
from lowering.lift.reduction_trees.load_resolver import TreeResolver


def summarize(machine: Machine, loop: ir.Loop, shape: Shape, plan: Plan) -> None:
    state = machine.state
    assert shape.turns is not None
    counter, start, facts, events = variable(shape.turns), state.path, state.facts, state.events
    guard = state.decide(substitute(shape.guard, {shape.counter: counter}))
    turn = Turn(
        loop, counter, guard, start, state.turns, functools.partial(TreeResolver, state.budget)
    )
    state.turns, state.path = (*state.turns, turn), all_of(start, guard)
    state.loops[counter], implied = loop, state.implied
    state.implied = (*implied, *map(Substitution({shape.counter: counter}), shape.as_written))
    slots = [Slot(turn, state.context, initial) for initial in shape.initial]
    current = [shape.induction(n, counter) or slot.term for n, slot in enumerate(slots)]
    assign(machine, shape.keys, current)
    heads = [Head(state.versions[m], turn, frozenset(state.instance(m))) for m in shape.memories]
    state.versions.update((head.memory, head) for head in heads)
    repeat = Repeat(counter)
    state.events = repeat.events

    run_turn_to_its_end(machine, loop)

    state.turns, state.path, state.events, turn.is_open = turn.enclosing, start, events, False
    state.implied = implied
    events.append(repeat)
    state.epoch += 1 if repeat.events else 0
    for head in heads:
        head.end = state.versions[head.memory]
        state.versions[head.memory] = head.previous if head.end is head else Closed(head)
    for slot, old, new in zip(slots, current, scalars_of(machine, shape.keys), strict=True):
        slot.following = new
        if old is not slot.term:
            slot.before, slot.after = old, _stepped(machine, slot, minus(new, old))
    rewritten = [head for head in heads if is_rewritten(head)]
    if rewritten:
        plan.promotable.add(loop)
    if rewritten and (loop in plan.promoted or any(map(has_contested_store, rewritten))):
        state.versions.update(solve_promoted(slots, heads, facts))
    else:
        solve(slots, facts)
    unsolved = [slot for slot in slots if slot.after is None]
    if unsolved and shape.turns <= MOST_UNROLLED_TURNS:
        raise no_known_reduction(loop, unsolved[0].initial.kind)
    last = [*state.context, ZERO]
    assign(
        machine, shape.keys, [slot.after or lazy(slot, last, slot.initial.kind) for slot in slots]
    )


def _stepped(machine: Machine, slot: Slot, step: Term) -> Term:
    """Where a variable that steps evenly ends up."""
    turn = slot.turn
    if isinstance(step, Integer) and (turns := interval(turn.counter, turn.guard)):
        return plus(slot.initial, scaled(select(turns.rest, turns.size, ZERO), step.value))
    total = reduced(turn, Update("add", step), slot.initial, turn.guard)
    return total if total.is_data else machine.state.simplify(total, machine.state.facts)
