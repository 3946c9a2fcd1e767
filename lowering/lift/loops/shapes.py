"""A trial turn on unknowns shows a loop's exits, and which of its variables step evenly."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from grammar import ir
from grammar.diagnostics import Diagnostic
from lowering.formula.core.index import in_ring
from lowering.formula.core.linear import combine, linear, minus, shifted
from lowering.formula.core.logic import all_of, at_least_zero, negate, without
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import transform
from lowering.formula.core.terms import TRUE, ZERO, Integer, Term, extent, variable
from lowering.formula.indices.tabulate import extremes
from lowering.lift.lazy_loads import Resolver
from lowering.lift.loops.plan import MOST_UNROLLED_TURNS
from lowering.lift.loops.trips import Exit, most_turns, running, turns_within
from lowering.lift.loops.turns import exits_to, forget, run_turn, scalars_of
from lowering.lift.machine.machine import Machine, Trial
from lowering.lift.memory.versions import Memory
from lowering.lift.reduction_trees.load_resolver import TreeResolver

_HORIZONS = (1 << 10, 1 << 16, 1 << 24)  # tried in turn: under a near one, nothing wraps


@dataclass
class Shape:
    """What a trial turn shows. The loop runs the turns of `counter` where `guard` holds.

    `steps` has, for each scalar that is carried, its constant step or None. The first turn is at
    `skipped`. `is_complete`: there is no other exit. `is_concrete`: an exit needs no data.
    """

    keys: list[Hashable]
    memories: list[Memory]
    initial: list[Term]
    steps: list[int | None]
    counter: Term
    guard: Term = TRUE
    turns: int | None = None
    is_complete: bool = True
    is_concrete: bool = False
    skipped: Term = ZERO

    def induction(self, position: int, counter: Term) -> Term | None:
        step = self.steps[position]
        if step is None:
            return None
        return combine(0, ((self.initial[position], 1), (counter, step), (self.skipped, -step)))

    def inductions(self, unknowns: list[Term]) -> dict[Term, Term]:
        return {
            old: new for n, old in enumerate(unknowns) if (new := self.induction(n, self.counter))
        }


@dataclass(frozen=True)
class _Seen:
    """A trial turn, in terms of the `unknowns` that it began with.

    `reads` has the (byte offset, size of the buffer) of each read that every turn makes.
    """

    unknowns: list[Term]
    steps: list[int | None]
    exits: list[Exit]
    reads: list[tuple[Term, int]]


def shape_of(
    machine: Machine, loop: ir.Loop, keys: list[Hashable], memories: list[Memory]
) -> Shape:
    """`keys` are the registers that the loop writes, and `memories` the rest."""
    seen, resolver = _trial_turn(machine, loop, keys, memories), TreeResolver(machine.state.budget)
    facts = resolver.no_facts.given(machine.state.path)
    initial = [
        resolver(start, facts) if step is not None and (start.is_lazy or start.height) else start
        for start, step in zip(scalars_of(machine, keys), seen.steps, strict=True)
    ]
    for horizon in _HORIZONS:
        endless = Shape(keys, memories, initial, seen.steps, variable(horizon))
        moved = (
            _timed(replace(endless, skipped=skip), seen, resolver, facts)
            for skip in _skips(endless, facts)
        )
        options = [option for option in moved if option.is_complete and option.turns is not None]
        shortest = min(options, key=lambda option: option.turns or 0, default=None)
        shape = shortest or _timed(endless, seen, resolver, facts)
        if shape.turns is not None:
            return shape
    first = dict(zip(seen.unknowns, initial, strict=True))
    shape.is_concrete = any(not transform(e.condition, first.get).is_data for e in seen.exits)
    if shape.is_complete and shape.guard.is_data:
        values = shape.inductions(seen.unknowns)
        counts = (
            turns_within(size, transform(offset, values.get), shape.guard, shape.counter, facts)
            for offset, size in seen.reads
        )
        shape.turns = min((count for count in counts if count is not None), default=None)
        if shape.turns is not None:
            message = f"the caller promises that this loop runs at most {shape.turns} turns"
            machine.state.promises[loop] = Diagnostic("info", message, loop.span)
    return shape


def _trial_turn(
    machine: Machine, loop: ir.Loop, keys: list[Hashable], memories: list[Memory]
) -> _Seen:
    """Run a turn on unknowns, without its inner loops, and put the state back."""
    state, places = machine.state, machine.places
    saved, jumps = replace(state), machine.frame.jumps
    state.registers, state.versions, state.events = dict(state.registers), dict(state.versions), []
    forget(machine, keys, memories)
    unknowns, versions, exits = scalars_of(machine, keys), dict(state.versions), list[Exit]()

    def note_exit() -> None:
        has_stored = any(state.versions[memory] is not versions[memory] for memory in memories)
        is_late = has_stored or scalars_of(machine, keys) != unknowns
        exits.append(Exit(without(state.path, saved.path), is_late))

    machine.trial = Trial([], note_exit)
    places.bounded_reads = reads = list[tuple[Term, Term, int]]()
    with exits_to(machine, machine.trial.exits):
        run_turn(machine, loop)
    steps = list(map(_step, unknowns, scalars_of(machine, keys)))
    machine.trial, places.bounded_reads, machine.frame.jumps = None, None, jumps
    vars(state).update(vars(saved))
    sure = [(offset, size) for path, offset, size in reads if path is saved.path]
    return _Seen(unknowns, steps, exits, sure)


def _step(old: Term, new: Term) -> int | None:
    step = in_ring(minus(new, old)) if old.kind == "int" else old
    return step.value if isinstance(step, Integer) else None


def _timed(shape: Shape, seen: _Seen, resolver: Resolver, facts: Facts) -> Shape:
    """`shape`, with the guard and the number of turns that its exits give."""
    values = shape.inductions(seen.unknowns)
    in_turn = [replace(e, condition=transform(e.condition, values.get)) for e in seen.exits]
    guard, is_complete = running(in_turn, shape.counter, resolver, facts)
    turns = most_turns(guard, shape.counter, facts)
    if shape.skipped is not ZERO:
        as_written = all_of(*(resolver(negate(e.condition), facts) for e in in_turn))
        is_complete &= guard is as_written and not any(e.is_late for e in in_turn)
        guard = all_of(guard, at_least_zero(minus(shape.counter, shape.skipped)))
    is_bounded = turns < extent(shape.counter)
    return replace(shape, guard=guard, is_complete=is_complete, turns=turns if is_bounded else None)


def _skips(shape: Shape, facts: Facts) -> Iterator[Term]:
    """A loop from max(a, b) is one from a, with turns skipped: its indices are then affine.

    So is one whose start is any short function of the ids, such as the first tap inside an image.
    """
    for start, step in zip(shape.initial, shape.steps, strict=True):
        for atom, k in linear(start)[1].items() if step == 1 else ():
            if atom.op == "max" and k == 1:
                yield from (minus(atom, operand) for operand in atom.args)
            elif atom.op in ("select", "min") and not start.is_data:
                reach = extremes(start, facts)
                if reach and reach[1] - reach[0] < MOST_UNROLLED_TURNS:
                    yield shifted(start, -reach[0])
