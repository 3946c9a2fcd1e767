"""Loops. The body runs once, on a counter; failing that it is unrolled, or becomes a WHILE."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from grammar import ir
from grammar.diagnostics import Unsupported
from lowering.formula.counting import interval
from lowering.formula.index import in_ring
from lowering.formula.linear import combine, linear, minus, plus, scaled, shifted
from lowering.formula.logic import all_of, at_least_zero, negate, without
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import substitute, transform
from lowering.formula.scalar import select
from lowering.formula.tabulate import extremes, witness
from lowering.formula.terms import FALSE, TRUE, ZERO, Term, extent, integer, unknown, variable
from lowering.lift.accesses import Repeat
from lowering.lift.effects import EffectFinder
from lowering.lift.forcing import Forcer, NoClosedForm, Turn, lazy
from lowering.lift.loop_memory import Closed, Head
from lowering.lift.machine import Machine
from lowering.lift.memory import Contents, Memory
from lowering.lift.network_forcing import NetworkForcer
from lowering.lift.recurrences import Slot, reduced
from lowering.lift.solving import solve
from lowering.lift.state import Arrival
from lowering.lift.statistics import solve_cell
from lowering.lift.trips import Exit, most_turns, running, turns_within
from lowering.lift.values import Pointer, Value, lanewise, leaves, zero

MOST_UNROLLED_TURNS = 32
MOST_CONCRETE_TURNS = 64
_HORIZONS = (1 << 10, 1 << 16, 1 << 24)  # tried in turn: under a near one, nothing wraps


@dataclass
class Plan:
    """What the attempts so far have shown of loops with no closed form.

    A short one is `recurrent`, and unrolled. If that fails or grows too large, it is `generic`.
    """

    recurrent: dict[ir.Loop, NoClosedForm] = field(default_factory=dict)
    generic: dict[ir.Loop, NoClosedForm] = field(default_factory=dict)
    turns: dict[ir.Loop, int] = field(default_factory=dict)
    most_unrolled: int = MOST_UNROLLED_TURNS

    def stop_unrolling(self) -> None:
        self.generic.update(self.recurrent)
        self.recurrent.clear()
        self.most_unrolled = 0

    def demote(self, failure: NoClosedForm) -> None:
        loop = failure.loop
        if (
            self.recurrent.pop(loop, None) is None
            and 1 < self.turns.get(loop, 0) <= self.most_unrolled
        ):
            self.recurrent[loop] = failure
        else:
            self.generic[loop] = failure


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
    guard: Term
    turns: int | None
    is_complete: bool
    is_concrete: bool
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


def scalars_of(machine: Machine, keys: list[Hashable]) -> list[Term]:
    return [term for key in keys for term in leaves(machine.state.registers[key])]


def assign(machine: Machine, keys: list[Hashable], terms: list[Term]) -> None:
    remaining = iter(terms)
    for key in keys:
        registers = machine.state.registers
        registers[key] = lanewise(lambda _: next(remaining), registers[key])


@contextmanager
def exits_to(machine: Machine, target: list[Arrival]) -> Iterator[None]:
    frame = machine.frame
    frame.breaks.append(target)
    frame.loop_exits.append(target)
    yield
    frame.breaks.pop()
    frame.loop_exits.pop()


def run_turn(machine: Machine, loop: ir.Loop) -> None:
    frame = machine.frame
    frame.continues.append([])
    machine.landing(frame.continues[-1], functools.partial(machine.block, loop.body))
    frame.continues.pop()
    machine.block(loop.continuing)
    if loop.break_if is not None and machine.state.path is not FALSE:
        machine.branch(
            machine.term(loop.break_if), lambda: machine.jump(frame.breaks[-1]), lambda: None
        )


def run_turn_to_its_end(machine: Machine, loop: ir.Loop) -> Term:
    """Run one turn, and give the path of those that go on. The registers are everyone's."""
    exits: list[Arrival] = []
    going_on = [FALSE]

    def turn() -> None:
        run_turn(machine, loop)
        going_on[0] = machine.state.path

    with exits_to(machine, exits):
        machine.landing(exits, turn)
    return going_on[0]


class Loops:
    def __init__(
        self, plan: Plan, as_recurrence: Callable[[Machine, ir.Loop, Shape, NoClosedForm], None]
    ) -> None:
        self._plan, self._as_recurrence = plan, as_recurrence
        self._effects = EffectFinder()
        self._is_probing = False

    def __call__(self, machine: Machine, loop: ir.Loop) -> None:
        frame, registers = machine.frame, machine.state.registers
        keys, memories = self._carried(machine, loop)
        if self._effects(loop).returns:
            registers[frame.has_returned] = FALSE
            keys.append(frame.has_returned)
            if frame.function.result is not None:
                registers.setdefault(frame, zero(frame.function.result))
                keys.append(frame)
        if self._is_probing:
            _forget(machine, keys, memories)
        else:
            self._run(machine, loop, keys, memories)
        if self._effects(loop).returns and machine.state.path is not FALSE:
            returned = machine.state.registers[frame.has_returned]
            assert isinstance(returned, Term)
            returned = (
                returned
                if returned.is_data
                else machine.state.simplify(returned, machine.state.facts)
            )
            machine.branch(returned, machine.leave_function, lambda: None)
            machine.state.registers[frame.has_returned] = FALSE

    def _carried(self, machine: Machine, loop: ir.Loop) -> tuple[list[Hashable], list[Memory]]:
        variables = []
        for root in self._effects(loop).written:
            pointer: Value = machine.values[root] if isinstance(root, ir.Symbol) else Pointer(root)
            assert isinstance(pointer, Pointer)
            variables.append(pointer.variable)
        variables = list(dict.fromkeys(variables))
        keys: list[Hashable] = [v for v in variables if machine.places.is_register(v)]
        return keys, [memory for v in variables for memory in machine.places.memories(v)]

    def _run(
        self, machine: Machine, loop: ir.Loop, keys: list[Hashable], memories: list[Memory]
    ) -> None:
        if self._effects(loop).retries:
            machine.is_retrying = True
            _unroll(machine, loop, 1)
            machine.is_retrying = False
            return
        plan, shape = self._plan, self._probe(machine, loop, keys, memories)
        plan.turns[loop] = max(plan.turns.get(loop, 0), shape.turns or 0)
        is_short = shape.turns is not None and shape.turns <= MOST_UNROLLED_TURNS
        if shape.turns == 0:
            return
        _refuse_if_endless(loop, shape, machine.state.path)
        if loop in plan.generic:
            self._as_recurrence(machine, loop, shape, plan.generic[loop])
        elif (
            shape.turns is not None
            and shape.turns > 1
            and shape.is_complete
            and loop not in plan.recurrent
        ):
            _summarize(machine, loop, shape)
        elif is_short or shape.turns is None and shape.is_concrete:
            if not shape.is_complete and not shape.is_concrete:
                plan.recurrent.setdefault(loop, _unbounded(loop))
            _unroll(
                machine,
                loop,
                MOST_CONCRETE_TURNS if shape.turns is None else shape.turns,
                shape.turns is not None,
            )
        else:
            self._as_recurrence(machine, loop, shape, _unbounded(loop))

    def _probe(
        self, machine: Machine, loop: ir.Loop, keys: list[Hashable], memories: list[Memory]
    ) -> Shape:
        """Run a turn on unknowns, without inner loops, to see its exits and what steps evenly."""
        state, places = machine.state, machine.places
        saved, initial = replace(state), scalars_of(machine, keys)
        state.registers, state.versions, state.events = (
            dict(state.registers),
            dict(state.versions),
            [],
        )
        _forget(machine, keys, memories)
        unknowns, versions, exits = scalars_of(machine, keys), dict(state.versions), list[Exit]()

        def note_exit() -> None:
            is_late = scalars_of(machine, keys) != unknowns or any(
                state.versions[m] is not versions[m] for m in memories
            )
            exits.append(Exit(without(state.path, saved.path), is_late))

        self._is_probing, machine.ignored_exits, machine.on_ignored_exit = True, [], note_exit
        places.bounded_reads = reads = list[tuple[Term, Term, int]]()
        jumps = machine.frame.jumps
        with exits_to(machine, machine.ignored_exits):
            run_turn(machine, loop)
        steps = [
            _step(old, new) for old, new in zip(unknowns, scalars_of(machine, keys), strict=True)
        ]
        self._is_probing, machine.ignored_exits, places.bounded_reads = False, None, None
        machine.frame.jumps = jumps
        vars(state).update(vars(saved))

        forcer = NetworkForcer()
        facts = forcer.no_facts.given(state.path)
        initial = [
            forcer(x, facts) if step is not None and (x.is_lazy or x.height) else x
            for x, step in zip(initial, steps, strict=True)
        ]
        for horizon in _HORIZONS:
            shape = Shape(
                keys, memories, initial, steps, variable(horizon), TRUE, None, True, False
            )
            moved = (
                _timed(replace(shape, skipped=skip), unknowns, exits, forcer, facts)
                for skip in _skips(shape, facts)
            )
            options = [
                option for option in moved if option.is_complete and option.turns is not None
            ]
            shape = min(options, key=lambda option: option.turns or 0, default=None) or _timed(
                shape, unknowns, exits, forcer, facts
            )
            if shape.turns is not None:
                return shape
        values = shape.inductions(unknowns)
        first = dict(zip(unknowns, initial, strict=True))
        shape.is_concrete = any(not transform(e.condition, first.get).is_data for e in exits)
        if shape.is_complete and shape.guard.is_data:
            sure = [
                (transform(offset, values.get), size)
                for path, offset, size in reads
                if path is saved.path
            ]
            counts = (
                turns_within(size, offset, shape.guard, shape.counter, facts)
                for offset, size in sure
            )
            shape.turns = min((count for count in counts if count is not None), default=None)
        return shape


def _step(old: Term, new: Term) -> int | None:
    step = in_ring(minus(new, old)) if old.kind == "int" else old
    return step.attr if step.op == "const" else None


def _forget(machine: Machine, keys: list[Hashable], memories: list[Memory]) -> None:
    assign(machine, keys, [unknown(term.kind) for term in scalars_of(machine, keys)])
    for memory in memories:
        value = unknown(memory.kind)
        machine.state.versions[memory] = Contents(memory, lambda _, __, value=value: value)  # type: ignore[misc]


def _timed(
    shape: Shape, unknowns: list[Term], exits: list[Exit], forcer: Forcer, facts: Facts
) -> Shape:
    """`shape`, with the guard and the number of turns that its exits give."""
    values = shape.inductions(unknowns)
    in_turn = [replace(e, condition=transform(e.condition, values.get)) for e in exits]
    guard, is_complete = running(in_turn, shape.counter, forcer, facts)
    turns = most_turns(guard, shape.counter, facts)
    if shape.skipped is not ZERO:
        as_written = all_of(*(forcer(negate(e.condition), facts) for e in in_turn))
        is_complete &= guard is as_written and not any(e.is_late for e in exits)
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


def _refuse_if_endless(loop: ir.Loop, shape: Shape, path: Term) -> None:
    if shape.turns is None and shape.is_complete:
        last = integer(extent(shape.counter) - 1)
        still_running = all_of(path, substitute(shape.guard, {shape.counter: last}))
        if not still_running.is_data and witness(still_running) is not None:
            message = f"this loop never ends, or runs for more than {last.attr:,} turns"
            raise Unsupported(message, loop.span, help="check its condition and its step")


def _unbounded(loop: ir.Loop) -> NoClosedForm:
    return NoClosedForm(loop, "loop/data-dependent-length", "its number of turns depends on data")


def _unroll(machine: Machine, loop: ir.Loop, most: int, is_bound: bool = False) -> None:
    """With `is_bound`, no turn after the first `most` has any effect."""
    exits: list[Arrival] = []

    def turns() -> None:
        for _ in range(most):
            run_turn(machine, loop)
            if machine.state.path is FALSE:
                return
        if not is_bound:
            run_turn(machine, loop) if not machine.is_retrying else machine.block(loop.body[:1])
            if machine.state.path is not FALSE:
                raise _unbounded(loop)

    with exits_to(machine, exits):
        machine.landing(exits, turns)


def _summarize(machine: Machine, loop: ir.Loop, shape: Shape) -> None:
    state = machine.state
    assert shape.turns is not None
    counter, start, facts, events = variable(shape.turns), state.path, state.facts, state.events
    guard = state.decide(substitute(shape.guard, {shape.counter: counter}))
    turn = Turn(loop, counter, guard, start, state.turns, NetworkForcer)
    state.turns, state.path = (*state.turns, turn), all_of(start, guard)
    slots = [Slot(turn, state.context, initial) for initial in shape.initial]
    current = [shape.induction(n, counter) or slot.term for n, slot in enumerate(slots)]
    assign(machine, shape.keys, current)
    heads = [Head(state.versions[m], turn, frozenset(state.instance(m))) for m in shape.memories]
    state.versions.update((head.memory, head) for head in heads)
    repeat = Repeat(counter)
    state.events = repeat.events

    run_turn_to_its_end(machine, loop)

    state.turns, state.path, state.events, turn.is_open = turn.enclosing, start, events, False
    events.append(repeat)
    state.epoch += 1 if repeat.events else 0
    for head in heads:
        head.end = state.versions[head.memory]
        state.versions[head.memory] = (
            head.previous if head.end is head else Closed(head, functools.partial(solve_cell, turn))
        )
    for slot, old, new in zip(slots, current, scalars_of(machine, shape.keys), strict=True):
        slot.following = new
        if old is not slot.term:
            slot.before, slot.after = old, _stepped(machine, slot, minus(new, old))
    solve(slots, facts)
    unsolved = [slot for slot in slots if slot.after is None]
    if unsolved and shape.turns <= MOST_UNROLLED_TURNS:
        raise unsolved[0].failure()
    last = [*state.context, ZERO]
    assign(
        machine, shape.keys, [slot.after or lazy(slot, last, slot.initial.kind) for slot in slots]
    )


def _stepped(machine: Machine, slot: Slot, step: Term) -> Term:
    """Where a variable that steps evenly ends up."""
    turn = slot.turn
    if step.op == "const" and (turns := interval(turn.counter, turn.guard)):
        return plus(slot.initial, scaled(select(turns.rest, turns.size, ZERO), step.attr))
    total = reduced(turn, "add", slot.initial, step, turn.guard)
    return total if total.is_data else machine.state.simplify(total, machine.state.facts)
