"""Compiles statements to closures. Control flow narrows the mask of running lanes.

A lane that breaks, continues or returns leaves the mask, and waits in a list for the end of its
loop, turn or function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_

import numpy as np

from grammar import ir
from grammar.diagnostics import Unsupported
from grammar.types import Pointer
from grammar.walk import Node, children
from lowering.verify.executor.atomics import UPDATES
from lowering.verify.executor.expressions import Program
from lowering.verify.executor.places import Local, Place
from lowering.verify.executor.turns import Statements, Turns, counting, leading_condition
from lowering.verify.executor.values import NOBODY, Code, Leaf, Mask, Value, choose, is_leaf, rejoin

Action = Callable[[], object]


class Routine(Statements):
    """A compiled function, for one choice of the places that its pointer parameters name."""

    def __init__(
        self, program: Program, function: ir.Function, pointers: Mapping[ir.Symbol, Place]
    ) -> None:
        super().__init__(program, pointers)
        self._function, self._is_entry = function, function is self.machine.step.entry.function
        self.deferred = {}
        self._breaks: list[list[Mask]] = []
        self._continues: list[list[Mask]] = []
        self._result: list[list[Leaf]] = []
        self._arguments = [
            self.slots.setdefault(parameter, [None])
            for parameter in function.parameters
            if parameter not in pointers
        ]
        self._body, self._cost = self._block(function.body), _cost(function.body)

    def run(self, arguments: list[Value]) -> Value:
        machine = self.machine
        for slot, argument in zip(self._arguments, arguments, strict=True):
            slot[0] = argument
        machine.spend(self._cost, self._function.span)
        mask, control = machine.mask, machine.control
        self._body()
        machine.mask, machine.control = mask, control
        if not self._result:
            return None
        result = self._result.pop()
        return result[0] if is_leaf(self._function.result) else result

    def call(self, node: ir.Call) -> Code:
        function, program = node.function, self.program
        pins: list[Action] = []
        values, pointers = [], {}
        for parameter, argument in zip(function.parameters, node.arguments, strict=True):
            if isinstance(parameter.type, Pointer):
                pin, pointers[parameter] = self.place(argument).pinned()
                pins.append(pin)
            else:
                values.append(self.value(argument))
        routines = {} if pointers else program.routines

        def call() -> Value:
            for pin in pins:
                pin()
            if function not in routines:  # compiled when first called, as many never are
                routines[function] = Routine(program, function, pointers)
            return routines[function].run([value() for value in values])

        return call

    def _block(self, block: ir.Block) -> Action:
        machine, actions = self.machine, [self.statement(statement) for statement in block]
        if len(actions) == 1:
            return actions[0]

        def run() -> None:
            for action in actions:
                action()
                if machine.mask is NOBODY:
                    return

        return run

    def statement(self, node: ir.Statement) -> Action:
        match node:
            case ir.Let():
                return self._let(node)
            case ir.Declare():
                return self._declare(node)
            case ir.Store() if node in self.deferred:
                return self.deferred[node]()
            case ir.Store():
                return self.store(node.pointer, node.value, node.span)
            case ir.Evaluate():
                return self._evaluate(node.value)
            case ir.If():
                return self._if(node)
            case ir.Switch():
                return self._switch(node)
            case ir.Loop():
                return self._loop(node)
            case ir.Break():
                return self._leave(self._breaks[-1])
            case ir.Continue():
                return self._leave(self._continues[-1])
            case ir.Return():
                return self._return(node)
        raise Unsupported("the executor cannot run this statement", node.span)

    def _let(self, node: ir.Let) -> Action:
        if isinstance(node.symbol.type, Pointer):
            pin, self.pointers[node.symbol] = self.place(node.value).pinned()
            return pin
        value = self.value(node.value)
        slot = self.slots[node.symbol] = [None]

        def let() -> None:
            slot[0] = value()

        return let

    def initial(self, variable: ir.Variable, value: ir.Expression | None, local: Local) -> Action:
        machine = self.machine
        leaves = self.zeros(variable.type).copy if value is None else self.leaves(value)

        def declare() -> None:
            local.leaves[:] = leaves()
            local.home = machine.mask.count

        return declare

    def _declare(self, node: ir.Declare) -> Action:
        local = self.variables[node.variable] = Local()
        return self.initial(node.variable, node.value, local)

    def _evaluate(self, value: ir.Expression) -> Action:
        if isinstance(value.type, Pointer):
            return self.place(value).pinned()[0]
        if isinstance(value, ir.Builtin) and value.name in UPDATES:
            return self.atomic(value, self.place(value.arguments[0]), used=False)
        return self.value(value)

    def _leave(self, waiting: list[Mask]) -> Action:
        machine = self.machine

        def leave() -> None:
            waiting.append(machine.mask)
            machine.mask = NOBODY

        return leave

    def _return(self, node: ir.Return) -> Action:
        machine, result = self.machine, self._result
        value = None if node.value is None else self.leaves(node.value)

        def leave() -> None:
            if self._is_entry:
                machine.living -= machine.mask.count
                machine.returned |= machine.mask.bits
            elif value is not None:
                new = value() if machine.control is None else list(map(machine.controlled, value()))
                if result:
                    pairs = zip(new, result.pop(), strict=True)
                    new = [choose(machine.mask.bits, leaf, earlier) for leaf, earlier in pairs]
                result.append(new)
            machine.mask = NOBODY

        return leave

    def _if(self, node: ir.If) -> Action:
        machine, condition = self.machine, self.value(node.condition)
        then, otherwise = self._block(node.then), self._block(node.otherwise)
        true, false = np.True_, np.False_

        def branch() -> None:
            value = condition()
            if value is true:
                then()
            elif value is false:
                otherwise()
            else:
                mask, control = machine.mask, machine.control
                ends = []
                for part, action in zip(machine.split(value), (then, otherwise), strict=True):
                    if part is not NOBODY:
                        machine.mask = part
                        action()
                        ends.append(machine.mask)
                self._converge(mask, ends, control)

        return branch

    def _converge(self, mask: Mask, ends: list[Mask], control: object) -> None:
        """An undefined condition stops mattering once all its lanes are together again."""
        self.machine.mask = rejoin(mask, ends)
        if self.machine.mask is mask:
            self.machine.control = control

    def _switch(self, node: ir.Switch) -> Action:
        machine, selector = self.machine, self.value(node.selector)
        self._breaks.append(ends := [])
        ordered = sorted(node.cases, key=lambda case: case.is_default)
        cases = [(case, self._block(case.body)) for case in ordered]
        self._breaks.pop()

        def switch() -> None:
            value, mask, control = selector(), machine.mask, machine.control
            rest = mask
            for case, action in cases:
                machine.mask = rest
                if not case.is_default:
                    matches = reduce(or_, (value == number for number in case.values))
                    machine.mask, rest = machine.split(matches)
                if machine.mask is not NOBODY:
                    action()
                    ends.append(machine.mask)
                if rest is NOBODY:
                    break
            self._converge(mask, ends, control)
            ends.clear()

        return switch

    def _loop(self, node: ir.Loop) -> Action:
        machine, span, true = self.machine, node.span, np.True_
        test, statements = leading_condition(node.body)
        condition = (lambda: true) if test is None else self.value(test)
        self._breaks.append(ends := [])
        skipped: list[Mask] = []
        self._continues.append(skipped)
        body, continuing = self._block(statements), self._block(node.continuing)
        break_if = None if node.break_if is None else self.value(node.break_if)
        self._breaks.pop()
        self._continues.pop()
        cost, shape = _cost(children(node)), counting(node)
        at_once = shape and Turns(self, node, shape, cost)

        def keep(staying: Mask, leaving: Mask) -> None:
            machine.mask = staying
            if leaving is not NOBODY:
                ends.append(leaving)

        def loop() -> None:
            mask, control, turns = machine.mask, machine.control, at_once.run() if at_once else 0
            while True:
                value = condition()
                if value is not true:
                    keep(*machine.split(value))
                start = machine.mask
                if start is NOBODY:
                    break
                turns += 1
                machine.spend(cost, span)
                body()
                if skipped:
                    machine.mask = rejoin(start, [machine.mask, *skipped])
                    skipped.clear()
                if machine.mask is NOBODY:
                    break
                continuing()
                if break_if is not None:
                    keep(*reversed(machine.split(break_if())))
                    if machine.mask is NOBODY:
                        break
            machine.turns += turns
            self._converge(mask, ends, control)
            ends.clear()

        return loop


def _cost(nodes: tuple[Node, ...]) -> int:
    """The nodes that run once with `nodes`. Inner loops count their own turns."""
    total, pending = 1, list(nodes)
    while pending:
        node = pending.pop()
        total += 1
        if not isinstance(node, ir.Loop):
            pending += children(node)
    return total
