"""Running one turn of a loop, and the scalars that it carries."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from grammar import ir
from lowering.formula.core.terms import FALSE, Term, unknown
from lowering.lift.machine.machine import Machine
from lowering.lift.machine.state import Arrival
from lowering.lift.machine.values import lanewise, leaves
from lowering.lift.memory.versions import Memory, filled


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


@contextmanager
def undone(machine: Machine) -> Iterator[None]:
    """Whatever is run inside leaves the state as it was."""
    state = machine.state
    saved, jumps = replace(state), machine.frame.jumps
    state.registers, state.versions, state.events = dict(state.registers), dict(state.versions), []
    yield
    machine.frame.jumps = jumps
    vars(state).update(vars(saved))


def forget(machine: Machine, keys: list[Hashable], memories: list[Memory]) -> None:
    """Make all that a loop may write unknown."""
    assign(machine, keys, [unknown(term.kind) for term in scalars_of(machine, keys)])
    for memory in memories:
        machine.state.versions[memory] = filled(memory, unknown(memory.kind))
