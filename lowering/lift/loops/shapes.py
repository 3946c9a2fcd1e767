"""A trial turn on unknowns shows a loop's exits, and which of its variables step evenly."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from grammar import ir
from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.formula.core.index import WORD, in_ring, wrap
from lowering.formula.core.linear import combine, linear, minus, shifted, volume
from lowering.formula.core.logic import all_of, at_least_zero, negate, without
from lowering.formula.core.nodes import Signed
from lowering.formula.core.ranges import Facts, bounds, conjuncts
from lowering.formula.core.rewrite import substitute, transform
from lowering.formula.core.terms import TRUE, ZERO, Integer, Term, extent, integer, variable, walk
from lowering.formula.indices.cases import is_never_negative
from lowering.formula.indices.tabulate import extremes
from lowering.lift.lazy_loads import Resolver
from lowering.lift.loops.lengths import (
    Read,
    plain_guard,
    promise,
    promised_facts,
    sure_reads,
    tail_start,
    turns_of_first_lane,
    within_promise,
)
from lowering.lift.loops.plan import MOST_UNROLLED_TURNS
from lowering.lift.loops.trips import Exit, most_turns, running
from lowering.lift.loops.turns import exits_to, forget, run_turn, scalars_of, undone
from lowering.lift.machine.machine import Machine, Trial
from lowering.lift.memory.versions import Memory
from lowering.lift.reduction_trees.load_resolver import TreeResolver

_HORIZONS = (1 << 10, 1 << 16, 1 << 24)  # tried in turn: under a near one, nothing wraps
_MOST_STARTS = 64  # each has a mask as long as the buffer


@dataclass
class Shape:
    """What a trial turn shows. The loop runs the turns of `counter` where `guard` holds.

    `steps` has, for each scalar that is carried, its constant step or None. The first turn is at
    `skipped`. `is_complete`: there is no other exit. `is_concrete`: an exit needs no data.
    `hit` is the one other exit, if it depends on no earlier turn.
    `as_written` has the kernel's own tests, where `guard` is a plainer form of them.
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
    hit: Term | None = None
    as_written: tuple[Term, ...] = ()

    def induction(self, position: int, counter: Term) -> Term | None:
        step = self.steps[position]
        if step is None:
            return None
        return combine(0, ((self.initial[position], 1), (counter, step), (self.skipped, -step)))

    def inductions(self, unknowns: list[Term]) -> dict[Term, Term]:
        return {
            old: new for n, old in enumerate(unknowns) if (new := self.induction(n, self.counter))
        }


@frozen
class _Seen:
    """A trial turn, in terms of the `unknowns` that it began with."""

    unknowns: list[Term]
    steps: list[int | None]
    exits: list[Exit]
    reads: list[Read]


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
            if not shape.is_complete:
                return _with_hit(shape, seen, resolver, facts)
            if machine.state.promised and shape.guard.is_data and shape.skipped is ZERO:
                return _promised(machine, loop, shape, resolver) or shape  # it may be a tail
            return shape
    first = dict(zip(seen.unknowns, initial, strict=True))
    shape.is_concrete = any(not transform(e.condition, first.get).is_data for e in seen.exits)
    if shape.guard.is_data or any(start.is_data for start in initial):
        return _promised(machine, loop, shape, resolver) or shape
    return shape


def _with_hit(shape: Shape, seen: _Seen, resolver: Resolver, facts: Facts) -> Shape:
    """`shape` with its `hit`. An exit such as `!(i < n && x[i] != 0)` is two."""
    values = shape.inductions(seen.unknowns).get
    stays = (t for e in seen.exits for t in conjuncts(negate(transform(e.condition, values))))
    hits, known = list[Term](), list[Term]()
    for test in stays:
        _, is_counted = running([Exit(negate(test), False)], shape.counter, resolver, facts)
        (known if is_counted else hits).append(test)
    ends_early = all_of(*(resolver(test, facts) for test in known)) is shape.guard
    if len(hits) != 1 or not ends_early or any(term.op == "unknown" for term in walk(*hits)):
        return shape
    return replace(shape, hit=negate(hits[0]), as_written=tuple(known))


def _promised(machine: Machine, loop: ir.Loop, shape: Shape, resolver: Resolver) -> Shape | None:
    """`shape` with the most turns that keep its reads, or an earlier loop's, in their buffers."""
    state, facts = machine.state, resolver.no_facts.given(machine.state.path)
    seen = _trial_turn(machine, loop, shape.keys, shape.memories, enters_loops=True)
    counter = variable(_HORIZONS[-1])
    unbounded = replace(shape, counter=counter)
    options = [*_from_zero(unbounded, seen), unbounded]
    if shape.turns is not None:
        start = tail_start(_reads_of(shape, seen), shape.guard, shape.counter)
        options = [replace(unbounded, skipped=start)] if start and not start.free else []
    for option in options:
        option = _timed(option, seen, resolver, facts)
        if not option.is_complete or not option.guard.is_data:
            continue
        guard = plain_guard(option.guard, counter, state)
        reads = list(sure_reads(_reads_of(option, seen), guard, state))
        own = turns_of_first_lane(reads, guard, counter, state)
        known = most_turns(guard, counter, promised_facts(state))
        turns = known if own is None else min(own, known)
        if turns < extent(counter) and _starts_inside(option, reads):
            message = f"the caller promises that this loop runs at most {turns} turns"
            state.promises[loop] = Diagnostic("info", message, loop.span)
            promise(reads, guard, counter, turns, state)
            values = option.inductions(seen.unknowns).get
            tests = (negate(transform(e.condition, values)) for e in seen.exits if not e.is_late)
            written = tuple(t for test in (option.guard, *tests) for t in conjuncts(test))
            return replace(
                option, guard=within_promise(guard, state), turns=turns, as_written=written
            )
    return None


def _reads_of(shape: Shape, seen: _Seen) -> list[Read]:
    values = shape.inductions(seen.unknowns).get
    return [
        Read(transform(r.test, values), transform(r.offset, values), r.size) for r in seen.reads
    ]


def _from_zero(shape: Shape, seen: _Seen) -> Iterator[Shape]:
    """A loop from a position in a buffer is one from 0, with the turns before that skipped."""
    tested = walk(*(leaving.condition for leaving in seen.exits))
    signs = {t.args[0]: t.signed for t in tested if t.op == "wrap" and isinstance(t, Signed)}
    for n, (start, step) in enumerate(zip(shape.initial, shape.steps, strict=True)):
        if step == 1 and start.is_data and volume(start.free) <= _MOST_STARTS:
            first = start
            if not is_never_negative(start, Facts()) or bounds(start)[1] >= WORD:
                first = wrap(start, signs.get(seen.unknowns[n], False))
            initial = [*shape.initial[:n], first, *shape.initial[n + 1 :]]
            yield replace(shape, initial=initial, skipped=first)


def _starts_inside(shape: Shape, reads: list[Read]) -> bool:
    """A loop that is counted from 0 must not have begun below it, unless a read is then outside."""
    before = (substitute(read.offset, {shape.counter: integer(-1)}) for read in reads)
    return is_never_negative(shape.skipped, Facts()) or any(
        not offset.is_data and bounds(offset)[0] < 0 and offset.free.isdisjoint(shape.guard.free)
        for offset in before
    )


def _trial_turn(
    machine: Machine,
    loop: ir.Loop,
    keys: list[Hashable],
    memories: list[Memory],
    enters_loops: bool = False,
) -> _Seen:
    """Run a turn on unknowns, without its inner loops, and put the state back."""
    state, places, start = machine.state, machine.places, machine.state.path
    with undone(machine):
        forget(machine, keys, memories)
        unknowns, versions, exits = scalars_of(machine, keys), dict(state.versions), list[Exit]()

        def note_exit() -> None:
            has_stored = any(state.versions[memory] is not versions[memory] for memory in memories)
            is_late = has_stored or scalars_of(machine, keys) != unknowns
            exits.append(Exit(without(state.path, start), is_late))

        machine.trial = Trial([], note_exit, enters_loops)
        places.bounded_reads = reads = list[tuple[Term, Term, int]]()
        with exits_to(machine, machine.trial.exits):
            run_turn(machine, loop)
        steps = list(map(_step, unknowns, scalars_of(machine, keys)))
        machine.trial, places.bounded_reads = None, None
    return _Seen(unknowns, steps, exits, [Read(without(x[0], start), *x[1:]) for x in reads])


def _step(old: Term, new: Term) -> int | None:
    step = in_ring(minus(new, old)) if old.kind == "int" else old
    return step.value if isinstance(step, Integer) else None


def _timed(shape: Shape, seen: _Seen, resolver: Resolver, facts: Facts) -> Shape:
    """`shape`, with the guard and the number of turns that its exits give."""
    values = shape.inductions(seen.unknowns)
    in_turn = [replace(e, condition=transform(e.condition, values.get)) for e in seen.exits]
    outside = facts.ordered
    if shape.skipped.is_data:
        facts = facts.given(at_least_zero(minus(shape.counter, shape.skipped)))
    guard, is_complete = running(in_turn, shape.counter, resolver, facts)
    turns = most_turns(guard, shape.counter, facts.none().given(*outside))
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
