"""Runs many turns of a simple loop at once.

    for (var k = 0u; k < n; k++) { let v = x[base + k]; sum += v * v; out[k] = out[k] * a + v; }

The counter becomes a column, so each value in the body has a row for each turn and a column for
each lane. A total is then accumulated down the rows, in order, and an element of a local array
that the counter names takes its own row. Inner loops and branches, such as those over a window,
run as usual while they go the same way in every turn. Nothing is stored until all is computed, so
at anything unusual, such as an index out of range, the turns are left to the ordinary loop.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from grammar import ir
from grammar.frozen import frozen
from grammar.types import I32, U32, Matrix, Pointer, Scalar, Vector, scalar_type
from grammar.walk import walk
from lowering.verify.executor.expressions import Expressions
from lowering.verify.executor.machine import pace_of_rows
from lowering.verify.executor.places import Local, storer
from lowering.verify.executor.subgroups import is_collective
from lowering.verify.executor.values import Code, Irregular, Leaf, Tainted, is_leaf, leaf_count

FEWEST_TURNS = 16
MOST_ELEMENTS = 1 << 16
"""Turns times lanes, in one go."""
MOST_TERMS = 128
"""What one turn may add to a total, since all its terms are held."""
_FOLDS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_NEUTRAL = {"+": -0.0, "-": 0.0, "*": 1.0}

Commit = Callable[[], None]


@frozen
class Counting:
    """`body` runs while `counter < bound`, and the counter goes up by `stride`."""

    counter: ir.Variable
    bound: ir.Expression
    stride: ir.Expression
    body: ir.Block


def counting(loop: ir.Loop) -> Counting | None:
    test, body = leading_condition(loop.body)
    match test, loop.continuing, loop.break_if:
        case (
            ir.Binary(op="<", left=left, right=bound),
            (ir.Store(pointer=ir.Address(variable=counter), value=ir.Binary(op="+") as step),),
            None,
        ) if _loads(left, counter) and _loads(step.left, counter):
            if counter.type in (I32, U32) and not any(map(_leaves_the_turn, body)):
                return Counting(counter, bound, step.right, body)
    return None


def leading_condition(body: ir.Block) -> tuple[ir.Expression | None, ir.Block]:
    match body:
        case (ir.If(then=(), otherwise=(ir.Break(),)) as test, *_):
            return test.condition, body[1:]
    return None, body


def _leaves_the_turn(node: ir.Statement) -> bool:
    if isinstance(node, ir.If):
        return any(map(_leaves_the_turn, (*node.then, *node.otherwise)))
    return not isinstance(node, ir.Let | ir.Declare | ir.Store | ir.Loop)


def _loads(node: ir.Expression, variable: ir.Variable) -> bool:
    return isinstance(node, ir.Load) and _is_address(node.pointer, variable)


def _is_address(node: object, variable: ir.Variable) -> bool:
    return isinstance(node, ir.Address) and node.variable is variable


def _fold(store: ir.Store) -> tuple[str, ir.Expression] | None:
    """The operation and the term, in `total = total op term`."""
    if not isinstance(store.pointer, ir.Address) or not isinstance(
        store.value.type, Scalar | Vector
    ):
        return None
    match store.value:
        case (
            ir.Binary(op=name, left=left, right=right)
            | ir.Builtin(name=name, arguments=(left, right))
        ) if name in _FOLDS and left.type == right.type:
            if _loads(left, store.pointer.variable):
                return name, right
            if name != "-" and _loads(right, store.pointer.variable):
                return name, left
        case ir.Builtin(name="fma", arguments=(a, b, total)) as call:
            if _loads(total, store.pointer.variable):
                return "+", ir.Binary(call.type, call.span, "*", a, b)
    return None


def _element(pointer: object, counter: ir.Variable) -> ir.Variable | None:
    """The array, in `array[counter]`."""
    match pointer:
        case ir.Index(base=ir.Address(variable=array), index=index) if _loads(index, counter):
            return array
    return None


def _is_pure(node: object) -> bool:
    """It changes no memory, and does not mix the lanes."""
    match node:
        case ir.Call() | ir.Use(type=Pointer()) | ir.Return() | ir.Switch():
            return False
        case ir.Binary():
            return not isinstance(node.type, Matrix)
        case ir.Builtin(name=name):
            ordered = name.startswith(("atomic", "workgroup", "subgroup"))
            return not (ordered or is_collective(name))
    return True


class Statements(Expressions):
    """A store that is in `deferred` is compiled by its entry there."""

    deferred: dict[ir.Store, Callable[[], Callable[[], object]]]

    @abstractmethod
    def statement(self, node: ir.Statement) -> Callable[[], object]: ...


class Turns:
    """The way to run the turns of `loop` at once. It is worked out when there first are enough."""

    def __init__(self, routine: Statements, loop: ir.Loop, shape: Counting, cost: int) -> None:
        self._routine, self._shape, self._span, self._cost = routine, shape, loop.span, cost
        self._machine, self._counter = routine.machine, routine.variables[shape.counter]
        self._count = self._widest = self._lanes = 1
        self._retry_at = 0.0
        self._actions: list[Callable[[], Any]] | None = None
        self._results: list[Callable[[], Commit]] = []
        self._is_possible = self._has_fixed_limits()
        if self._is_possible:
            self._bound, self._stride = routine.value(shape.bound), routine.value(shape.stride)

    def _has_fixed_limits(self) -> bool:
        shape = self._shape
        pointers = [each.pointer for each in walk(*shape.body) if isinstance(each, ir.Store)]
        changing = {node.variable for node in walk(*pointers) if isinstance(node, ir.Address)}
        changing.add(shape.counter)
        return shape.counter.space == "function" and all(
            _is_pure(node) and not (isinstance(node, ir.Address) and node.variable in changing)
            for node in walk(shape.bound, shape.stride)
        )

    def run(self) -> int:
        """Take the turns that all running lanes have ahead of them. Returns how many were taken."""
        machine, done = self._machine, 0
        while self._is_possible and machine.control is None and machine.steps >= self._retry_at:
            assert isinstance(self._counter, Local)
            limits = start, bound, stride = self._counter.leaves[0], self._bound(), self._stride()
            if any(type(each) is Tainted or each.ndim > 1 for each in limits):
                break
            if stride.ndim or stride < 1:
                break
            room = bound.astype(np.int64) - start
            room = machine.mask.pack(room).min() if room.ndim else room
            count = min(-(-int(room) // int(stride)), MOST_ELEMENTS // machine.lanes)
            if count >= machine.rows > 0:
                raise Irregular  # this loop is a better one to run at once than that around it
            if machine.rows or count < FEWEST_TURNS or not self._take(start, stride, count):
                break
            done += count
        return done

    def _take(self, start: Leaf, stride: Leaf, count: int) -> bool:
        if self._actions is None:
            self._actions = self._compiled()
            self._is_possible = bool(self._actions)
        assert isinstance(self._counter, Local)
        machine, self._count, leaves = self._machine, count, self._counter.leaves
        mask, pace, turns = machine.mask, machine.pace, machine.turns
        leaves[0] = start + np.arange(count, dtype=start.dtype)[:, None] * stride
        self._widest, machine.rows, machine.pace = 1, count, pace_of_rows(count * machine.lanes)
        self._lanes = mask.count
        try:
            for action in self._actions:
                action()
            commits = [result() for result in self._results]
        except Irregular:
            # Inner loops were left half way, so their code is not used again.
            self._retry_at, self._actions, commits = 2 * machine.steps, None, []
        finally:
            leaves[0], machine.rows, machine.mask, machine.pace = start, 0, mask, pace
        machine.turns = turns + (machine.turns - turns) * count * bool(commits)
        if not commits:
            return False
        for commit in commits:
            commit()
        self._assign(self._shape.counter, [start + start.dtype.type(count) * stride])
        machine.steps += self._cost * pace_of_rows(count * self._widest)
        machine.spend(0, self._span)
        return True

    def _compiled(self) -> list[Callable[[], Any]]:
        """Nothing, unless each turn is independent of the others but for its totals."""
        nodes, self._results = list(walk(*self._shape.body)), []
        own = [each.variable for each in nodes if isinstance(each, ir.Declare)]
        stores = [
            each
            for each in nodes
            if isinstance(each, ir.Store) and not any(_is_address(each.pointer, v) for v in own)
        ]
        if not all(map(_is_pure, nodes)) or not all(self._is_apart(s, own) for s in stores):
            return []
        # Its names get new slots, which the ordinary code of the body must not see.
        routine = self._routine = copy(self._routine)
        routine.slots, routine.variables = dict(routine.slots), dict(routine.variables)
        routine.deferred = {
            each: partial(self._total, each, *fold)
            if (fold := _fold(each))
            else partial(self._elements, each)
            for each in stores
        }
        return [routine.statement(each) for each in self._shape.body]

    def _is_apart(self, store: ir.Store, declared: list[ir.Variable]) -> bool:
        """Is what it stores to a local variable that only this statement looks at?"""
        shape, is_total = self._shape, _fold(store) is not None
        variable = _element(store.pointer, shape.counter) if store in shape.body else None
        if is_total and isinstance(store.pointer, ir.Address):
            variable = store.pointer.variable
        if variable is None or variable in (shape.counter, *declared):
            return False
        mentions = sum(_is_address(node, variable) for node in walk(*shape.body))
        own = sum(_element(node, shape.counter) is variable for node in walk(store))
        is_local = variable.space in ("function", "private")
        return is_local and mentions == (2 if is_total else own)

    def _rows(self, code: Code, is_single: bool) -> list[np.ndarray]:
        """Each leaf of a value, with a row for each turn."""
        leaves = [code()] if is_single else code()
        if any(type(leaf) is Tainted for leaf in leaves):
            raise Irregular
        widths = [np.shape(leaf)[-1] if np.ndim(leaf) else 1 for leaf in leaves]
        self._widest = max(self._widest, *widths)
        pairs = zip(leaves, widths, strict=True)
        return [np.broadcast_to(leaf, (self._count, width)) for leaf, width in pairs]

    def _total(self, store: ir.Store, name: str, term: ir.Expression) -> Callable[[], None]:
        assert isinstance(store.pointer, ir.Address)
        routine, machine, variable = self._routine, self._machine, store.pointer.variable
        local, code = routine.variables[variable], routine.value(term)
        assert isinstance(local, Local)
        precision, scalar = routine.precision, scalar_type(term.type)
        is_disturbed = precision.jitter and scalar.is_float and name in ("+", "-", "*")
        operation = precision.accumulation(name, scalar) if is_disturbed else None
        terms: list[list[np.ndarray]] = []

        def collect() -> None:
            rows = self._rows(code, is_leaf(term.type))
            if len(terms) == MOST_TERMS or any(type(leaf) is Tainted for leaf in local.leaves):
                raise Irregular
            if machine.mask.count < self._lanes:
                if operation:  # it would disturb the terms that are left out
                    raise Irregular
                idle = (np.array(_NEUTRAL.get(name, leaf), leaf.dtype) for leaf in local.leaves)
                rows = [np.where(machine.mask.bits, *pair) for pair in zip(rows, idle, strict=True)]
            terms.append(rows)

        def folded(first: Leaf, *parts: np.ndarray) -> Leaf:
            width = max(first.size, *(part.shape[1] for part in parts))
            table = np.empty((1 + self._count * len(parts), width), parts[0].dtype)
            table[0] = first
            for at, part in enumerate(parts, 1):
                table[at :: len(parts)] = part
            if operation is None and width > 1:  # only a single column is summed in pairs
                return _FOLDS[name].reduce(table, dtype=table.dtype, initial=None)
            sums = _FOLDS[name].accumulate(table, dtype=table.dtype)
            if operation is None:
                return _leaf(sums[-1].copy())
            moved = operation(sums[:-1], table[1:])
            if type(moved) is Tainted or name == "*" or not np.isfinite(moved).all():
                raise Irregular
            return _leaf(sums[-1] + (moved - sums[1:]).sum(axis=0))

        def result() -> Commit:
            totals = list(map(folded, local.leaves, *terms) if terms else local.leaves)
            terms.clear()
            return lambda: self._assign(variable, totals)

        self._results.append(result)
        return collect

    def _elements(self, store: ir.Store) -> Callable[[], None]:
        routine, array = self._routine, _element(store.pointer, self._shape.counter)
        assert array is not None and store.value.type is not None
        local, code = routine.variables[array], routine.value(store.value)
        assert isinstance(local, Local) and isinstance(self._counter, Local)
        size, counter, new = leaf_count(store.value.type), self._counter.leaves, list[Leaf]()

        def compute() -> None:
            column = counter[0].astype(np.int64) * size
            if column.shape[1] > 1 or column.min() < 0 or column.max() >= len(local.leaves):
                raise Irregular
            new[:] = local.leaves
            for shift, rows in enumerate(self._rows(code, is_leaf(store.value.type))):
                values = rows[:, 0] if rows.shape[1] == 1 else rows
                for at, row in zip(column.ravel().tolist(), values, strict=True):
                    new[at + shift] = row

        self._results.append(lambda: partial(self._assign, array, new))
        return compute

    def _assign(self, variable: ir.Variable, leaves: list[Leaf]) -> None:
        place = self._routine.place(ir.Address(None, self._span, variable))
        value = leaves[0] if is_leaf(variable.type) else leaves
        storer(self._machine, place, None, lambda: value)()


def _leaf(row: np.ndarray) -> Leaf:
    return row[0] if len(row) == 1 else row
