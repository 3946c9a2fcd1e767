"""Runs a kernel once, on symbols, for all of its invocations together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from grammar import ir
from grammar.constants.fold import constructed
from grammar.diagnostics import Span, Unsupported
from grammar.frozen import frozen
from grammar.types import Array, Vector, scalar_type
from grammar.walk import walk
from lowering.formula.core.logic import all_of, any_of, negate
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import FALSE, TRUE, Term, extent, integer, located
from lowering.launch.step import DEFAULT_SUBGROUP_SIZE, Step
from lowering.lift.machine import maths, operators
from lowering.lift.machine.cooperation import Subgroups, atomic
from lowering.lift.machine.places import Places
from lowering.lift.machine.state import Arrival, State
from lowering.lift.machine.values import (
    Pointer,
    Value,
    array_of,
    as_term,
    as_tuple,
    element,
    lanewise,
    leaves,
    literal,
    zero,
)
from lowering.lift.memory.accesses import Barrier

_STEPS_PER_STATEMENT = 3


@dataclass(eq=False)
class Frame:
    """One call. It is also the key of the register that holds its result."""

    function: ir.Function
    returns: list[Arrival] = field(default_factory=list)
    breaks: list[list[Arrival]] = field(default_factory=list)
    continues: list[list[Arrival]] = field(default_factory=list)
    loop_exits: list[list[Arrival]] = field(default_factory=list)
    jumps: int = 0

    @property
    def has_returned(self) -> tuple[Frame, str]:
        """The key of the register that is set by a `return` inside a loop."""
        return self, "returned"


@frozen
class Trial:
    """A turn that is run only to be looked at. A jump to `exits` is noted, and not taken.

    Inner loops are skipped. With `enters_loops`, their first turns are run, for their reads.
    """

    exits: list[Arrival]
    note_exit: Callable[[], None]
    enters_loops: bool


class Machine:
    """Expressions and statements. Loops have modules of their own: `run_loop` gets them."""

    def __init__(
        self, step: Step, state: State, places: Places, run_loop: Callable[[Machine, ir.Loop], None]
    ) -> None:
        self.state, self.places, self._run_loop = state, places, run_loop
        self._step = step
        self._subgroups = Subgroups(state, step.subgroup_size or DEFAULT_SUBGROUP_SIZE)
        self.values: dict[ir.Symbol, Value] = {}
        self.frame = Frame(step.entry.function)
        self.trial: Trial | None = None
        self.is_retrying = False

    def run(self) -> None:
        entry = self._step.entry
        for variable in entry.variables:
            if variable.space == "private":
                self._declare(variable, variable.initializer, variable.span)
        self._call(
            entry.function, [self._builtin_value(p.builtin) for p in entry.function.parameters]
        )

    def _builtin_value(self, name: str | None) -> Value:
        grid, subgroups = self.state.grid, self._subgroups
        values: dict[str | None, Value] = {
            "global_invocation_id": grid.global_ids,
            "local_invocation_id": grid.lanes,
            "local_invocation_index": grid.local_index,
            "workgroup_id": grid.groups,
            "num_workgroups": tuple(integer(extent(group)) for group in grid.groups),
            "subgroup_size": integer(subgroups.size),
            "subgroup_invocation_id": subgroups.lane,
            "subgroup_id": subgroups.number,
            "num_subgroups": integer(subgroups.count),
        }
        return values[name]

    # Statements

    def block(self, statements: ir.Block) -> None:
        for statement in statements:
            if self.state.path is FALSE:
                return
            self.state.budget.spend(statement.span, _STEPS_PER_STATEMENT)
            self._execute(statement)

    def _execute(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let():
                self.values[statement.symbol] = self.value(statement.value)
            case ir.Declare():
                self._declare(statement.variable, statement.value, statement.span)
            case ir.Store():
                pointer = self._pointer(statement.pointer)
                self.places.store(pointer, self.value(statement.value), statement.span)
            case ir.Evaluate():
                self._evaluate(statement.value)
            case ir.If():
                then, otherwise = (
                    functools.partial(self.block, b) for b in (statement.then, statement.otherwise)
                )
                self.branch(self.term(statement.condition), then, otherwise)
            case ir.Switch():
                self._switch(statement)
            case ir.Loop():
                self._run_loop(self, statement)
            case ir.Break():
                self.jump(self.frame.breaks[-1])
            case ir.Continue():
                self.jump(self.frame.continues[-1])
            case ir.Return():
                if statement.value is not None:
                    self.state.registers[self.frame] = self.value(statement.value)
                self.leave_function()

    def _declare(
        self, variable: ir.Variable, initializer: ir.Expression | None, span: Span
    ) -> None:
        value = None if initializer is None else self.value(initializer)
        if self.places.is_register(variable):
            self.state.registers[variable] = value or zero(variable.type)
            return
        self.places.declare(variable)
        if value is not None:
            self.places.store(Pointer(variable), value, span)

    def jump(self, target: list[Arrival]) -> None:
        if self.trial and target is self.trial.exits:
            self.trial.note_exit()
            return
        self.frame.jumps += 1
        target.append(self.state.leave())

    def leave_function(self) -> None:
        if self.frame.loop_exits:
            self.state.registers[self.frame.has_returned] = TRUE
            self.jump(self.frame.loop_exits[-1])
        else:
            self.jump(self.frame.returns)

    def landing(self, target: list[Arrival], body: Callable[[], None]) -> None:
        """Run `body`, and join those that jump to `target` with those that reach its end."""
        start, jumps = self.state.path, self.frame.jumps
        body()
        self.frame.jumps -= len(target)
        if target:
            arrivals = [*target, self.state.leave()]
            self.state.gather(start, arrivals, is_everyone=self.frame.jumps == jumps)

    def branch(
        self, condition: Term, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        state = self.state
        condition = state.decide(condition)
        opposite = state.decide(negate(condition))
        if condition.op == "const" or opposite.op == "const":
            (then if condition is TRUE or opposite is FALSE else otherwise)()
            return
        start, registers, jumps, arrivals = state.path, state.registers, self.frame.jumps, []
        for test, run in ((condition, then), (opposite, otherwise)):
            state.path, state.registers = all_of(start, test), dict(registers)
            run()
            arrivals.append(Arrival(state.path, state.registers))
        if self.frame.jumps == jumps:
            arrivals = [
                Arrival(all_of(start, condition), arrivals[0].registers),
                Arrival(start, arrivals[1].registers),
            ]
        state.gather(start, arrivals, is_everyone=self.frame.jumps == jumps)

    def _switch(self, switch: ir.Switch) -> None:
        selector, scalar = self.term(switch.selector), scalar_type(switch.selector.type)
        default = next(case for case in switch.cases if case.is_default)
        run = functools.partial(self.block, default.body)
        for case in reversed([case for case in switch.cases if not case.is_default]):
            tests = (
                operators.scalar_binary("==", scalar, self.state.facts, selector, integer(v))
                for v in case.values
            )
            run = functools.partial(
                self.branch, any_of(*tests), functools.partial(self.block, case.body), run
            )
        self.frame.breaks.append([])
        self.landing(self.frame.breaks[-1], run)
        self.frame.breaks.pop()

    def _call(self, function: ir.Function, arguments: list[Value]) -> Value | None:
        self.values.update(zip(function.parameters, arguments, strict=True))
        caller, frame = self.frame, Frame(function)
        self.frame = frame
        self.landing(frame.returns, functools.partial(self.block, function.body))
        self.frame = caller
        self.state.registers.pop(frame.has_returned, None)
        result = self.state.registers.pop(frame, None)
        return zero(function.result) if result is None and function.result else result

    # Expressions

    def term(self, expression: ir.Expression) -> Term:
        return as_term(self.value(expression))

    def _pointer(self, expression: ir.Expression) -> Pointer:
        pointer = self.value(expression)
        assert isinstance(pointer, Pointer)
        return pointer

    def value(self, expression: ir.Expression) -> Value:
        value = self._evaluate(expression)
        assert value is not None
        if isinstance(value, Term):
            located(value, expression.span)
        elif isinstance(value, tuple) and isinstance(expression.type, Vector):
            for lane in leaves(value):
                located(lane, expression.span)
        return value

    def _evaluate(self, node: ir.Expression) -> Value | None:
        match node:
            case ir.Use():
                return self.values[node.symbol]
            case ir.Load():
                return self.places.load(self._pointer(node.pointer), node.span)
            case ir.Address():
                return Pointer(node.variable)
            case ir.Literal():
                assert node.type is not None
                return literal(node.value, node.type)
            case ir.Binary(op="&&" | "||"):
                return self._short_circuit(node)
            case ir.Binary():
                left, right = self.value(node.left), self.value(node.right)
                return operators.binary(
                    node.op, (node.left.type, node.right.type), left, right, self.state.facts
                )
            case ir.Index() | ir.Field():
                base = self.value(node.base)
                step = self.term(node.index) if isinstance(node, ir.Index) else node.index
                if isinstance(base, Pointer):
                    return Pointer(base.variable, (*base.path, step))
                return as_tuple(base)[step] if isinstance(step, int) else element(base, step)
            case ir.Swizzle():
                lanes = as_tuple(self.value(node.base))
                return tuple(lanes[lane] for lane in node.lanes)
            case ir.Unary():
                return lanewise(
                    functools.partial(operators.unary, node.op), self.value(node.operand)
                )
            case ir.Convert():
                scalars = scalar_type(node.operand.type), scalar_type(node.type)
                operand = self.value(node.operand)
                return lanewise(
                    functools.partial(operators.convert, *scalars, self.state.facts), operand
                )
            case ir.Construct():
                parts = [self.value(part) for part in node.parts]
                is_array = isinstance(node.type, Array)
                return array_of(parts) if is_array else constructed(node.type, parts)
            case ir.Call():
                return self._call(
                    node.function, [self.value(argument) for argument in node.arguments]
                )
        assert isinstance(node, ir.Builtin)
        return self._select(node) if node.name == "select" else self._builtin(node)

    def _short_circuit(self, node: ir.Binary) -> Term:
        left = self.term(node.left)
        right = [TRUE if node.op == "&&" else FALSE]

        def evaluate_right() -> None:
            right[0] = self.term(node.right)

        self.branch(left if node.op == "&&" else negate(left), evaluate_right, lambda: None)
        return (all_of if node.op == "&&" else any_of)(left, right[0])

    def _select(self, node: ir.Builtin) -> Value:
        """An operand without effects matters only where it is chosen, and so do its loads."""
        has_effects = any(
            isinstance(n, ir.Call) or isinstance(n, ir.Builtin) and _cooperates(n.name)
            for n in walk(*node.arguments)
        )
        if has_effects or isinstance(node.arguments[2].type, Vector):
            otherwise, then, condition = (self.value(argument) for argument in node.arguments)
            return lanewise(select, condition, then, otherwise)
        state, start = self.state, self.state.path
        test = state.decide(self.term(node.arguments[2]))
        if test.op == "const":
            return self.value(node.arguments[test is TRUE])
        operands = []
        for argument, holds in zip(node.arguments[:2], (negate(test), test), strict=True):
            state.path = all_of(start, holds)
            operands.append(self.value(argument))
        state.path = start
        return lanewise(select, test, operands[1], operands[0])

    def _barrier(self, orders_workgroup_memory: bool = True) -> None:
        self.state.epoch += 1
        self.state.events.append(Barrier(orders_workgroup_memory))

    def _builtin(self, node: ir.Builtin) -> Value | None:
        name = node.name
        if name.endswith("Barrier"):
            self._barrier(name == "workgroupBarrier")
            return None
        if name == "arrayLength":
            return self.places.array_length(self._pointer(node.arguments[0]), node.span)
        if name == "workgroupUniformLoad":
            pointer = self._pointer(node.arguments[0])
            self._barrier()
            value = self.places.load(pointer, node.span)
            self._barrier()
            return value
        arguments = [self.value(argument) for argument in node.arguments]
        if name == "atomicCompareExchangeWeak" and not self.is_retrying:
            raise Unsupported(
                "unrecognized pattern: a compare-exchange that is not retried in a loop", node.span
            )
        if name.startswith("atomic"):
            return atomic(node, arguments, self.places, self.state)
        if _cooperates(name):
            return self._subgroups.call(node, arguments)
        return maths.call(node, arguments, self.state.facts)


def _cooperates(name: str) -> bool:
    return name.startswith(("atomic", "subgroup", "quad", "workgroup"))
