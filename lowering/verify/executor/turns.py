"""Runs many turns of a simple loop at once.

    for (var k = 0u; k < n; k++) { let v = x[base + k]; sum += v * v; out[k] = out[k] * a + v; }

The counter becomes a column, so each value in the body has a row for each turn and a column for
each lane. A total is then accumulated down the rows, in order, and an element of a local array
that the counter names takes its own row. Nothing is stored until all is computed, so at anything
unusual, such as an index out of range, the turns are left to the ordinary loop.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from grammar import ir
from grammar.types import I32, U32, Matrix, Pointer, Scalar, Vector
from grammar.walk import walk
from lowering.verify.executor.expressions import Expressions
from lowering.verify.executor.places import Local, storer
from lowering.verify.executor.subgroups import is_collective
from lowering.verify.executor.values import (
    Code,
    Irregular,
    Leaf,
    Tainted,
    is_leaf,
    leaf_count,
    scalar_type,
)

FEWEST_TURNS = 16
MOST_ELEMENTS = 1 << 16
"""Turns times lanes, in one go."""
_FOLDS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}

Commit = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Counting:
    """`body` runs while `counter < bound`, and the counter goes up by `stride`."""

    counter: ir.Variable
    bound: ir.Expression
    stride: ir.Expression
    body: ir.Block


def counting(loop: ir.Loop) -> Counting | None:
    match loop:
        case ir.Loop(
            body=(
                ir.If(
                    condition=ir.Binary(op="<", left=left, right=bound),
                    then=(),
                    otherwise=(ir.Break(),),
                ),
                *body,
            ),
            continuing=(ir.Store(pointer=ir.Address(variable=counter), value=ir.Binary() as step),),
            break_if=None,
        ) if step.op == "+" and _loads(left, counter) and _loads(step.left, counter):
            is_straight = all(isinstance(each, ir.Let | ir.Declare | ir.Store) for each in body)
            if is_straight and counter.type in (I32, U32):
                return Counting(counter, bound, step.right, tuple(body))
    return None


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
    """It changes nothing, and neither narrows the running lanes nor mixes them."""
    match node:
        case ir.Call() | ir.Use(type=Pointer()):
            return False
        case ir.Binary():
            return node.op not in ("&&", "||") and not isinstance(node.type, Matrix)
        case ir.Builtin(name=name):
            ordered = name.startswith(("atomic", "workgroup", "subgroup"))
            return not (ordered or is_collective(name))
    return True


class Statements(Expressions):
    @abstractmethod
    def statement(self, node: ir.Statement) -> Callable[[], object]: ...


class Turns:
    """The way to run the turns of `loop` at once. It is worked out when there first are enough."""

    def __init__(self, routine: Statements, loop: ir.Loop, shape: Counting, cost: int) -> None:
        self._routine, self._shape, self._span, self._cost = routine, shape, loop.span, cost
        self._machine, self._counter = routine.machine, routine.variables[shape.counter]
        self._count = self._widest = 1
        self._retry_at = 0.0
        self._actions: list[Callable[[], Any]] | None = None
        self._is_possible = self._has_fixed_limits()
        if self._is_possible:
            self._bound, self._stride = routine.value(shape.bound), routine.value(shape.stride)

    def _has_fixed_limits(self) -> bool:
        shape = self._shape
        pointers = [each.pointer for each in shape.body if isinstance(each, ir.Store)]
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
            if any(type(each) is Tainted for each in limits) or np.ndim(stride) or stride < 1:
                break
            room = bound.astype(np.int64) - start
            room = machine.mask.pack(room).min() if room.ndim else room
            count = min(-(-int(room) // int(stride)), MOST_ELEMENTS // machine.lanes)
            if count < FEWEST_TURNS or not self._take(start, stride, count):
                break
            done += count
        return done

    def _take(self, start: Leaf, stride: Leaf, count: int) -> bool:
        if self._actions is None:
            self._actions = self._compiled()
            self._is_possible = bool(self._actions)
        assert isinstance(self._counter, Local)
        self._count, leaves = count, self._counter.leaves
        leaves[0] = start + np.arange(count, dtype=start.dtype)[:, None] * stride
        self._widest, self._machine.is_at_once = 1, True
        try:
            commits = [action() for action in self._actions]
        except Irregular:
            self._retry_at = 2 * self._machine.steps
            return False
        finally:
            leaves[0], self._machine.is_at_once = start, False
        if not commits:
            return False
        for commit in filter(None, commits):
            commit()
        self._assign(self._shape.counter, [start + start.dtype.type(count) * stride])
        self._machine.spend_rows(self._cost, count * self._widest, self._span)
        return True

    def _compiled(self) -> list[Callable[[], Any]]:
        """Nothing, unless each turn is independent of the others but for its totals."""
        routine, shape = self._routine, self._shape
        stores = [each for each in shape.body if isinstance(each, ir.Store)]
        if not all(map(_is_pure, walk(*shape.body))) or not all(map(self._is_apart, stores)):
            return []
        return [
            routine.statement(each)
            if not isinstance(each, ir.Store)
            else self._total(each, *fold)
            if (fold := _fold(each))
            else self._elements(each)
            for each in shape.body
        ]

    def _is_apart(self, store: ir.Store) -> bool:
        """Is what it stores to a local variable that only this statement looks at?"""
        shape, is_total = self._shape, _fold(store) is not None
        variable = _element(store.pointer, shape.counter)
        if is_total and isinstance(store.pointer, ir.Address):
            variable = store.pointer.variable
        declared = [each.variable for each in shape.body if isinstance(each, ir.Declare)]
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

    def _total(self, store: ir.Store, name: str, term: ir.Expression) -> Callable[[], Commit]:
        assert isinstance(store.pointer, ir.Address)
        routine, variable = self._routine, store.pointer.variable
        local, code = routine.variables[variable], routine.value(term)
        assert isinstance(local, Local)
        precision, scalar = routine.precision, scalar_type(term.type)
        is_disturbed = precision.jitter and scalar.is_float and name in ("+", "-", "*")
        operation = precision.accumulation(name, scalar) if is_disturbed else None

        def folded(first: Leaf, rows: np.ndarray) -> Leaf:
            if type(first) is Tainted:
                raise Irregular
            table = np.empty((len(rows) + 1, max(rows.shape[1], first.size)), rows.dtype)
            table[0], table[1:] = first, rows
            partial = _FOLDS[name].accumulate(table, dtype=rows.dtype)
            if operation is None:
                return _leaf(partial[-1].copy())
            moved = operation(partial[:-1], rows)
            if type(moved) is Tainted or name == "*" or not np.isfinite(moved).all():
                raise Irregular
            return _leaf(partial[-1] + (moved - partial[1:]).sum(axis=0))

        def compute() -> Commit:
            totals = list(map(folded, local.leaves, self._rows(code, is_leaf(term.type))))
            return lambda: self._assign(variable, totals)

        return compute

    def _elements(self, store: ir.Store) -> Callable[[], Commit]:
        routine, array = self._routine, _element(store.pointer, self._shape.counter)
        assert array is not None and store.value.type is not None
        local, code = routine.variables[array], routine.value(store.value)
        assert isinstance(local, Local) and isinstance(self._counter, Local)
        size, counter = leaf_count(store.value.type), self._counter.leaves

        def compute() -> Commit:
            column = counter[0].astype(np.int64) * size
            if column.shape[1] > 1 or column.min() < 0 or column.max() >= len(local.leaves):
                raise Irregular
            new = list(local.leaves)
            for shift, rows in enumerate(self._rows(code, is_leaf(store.value.type))):
                values = rows[:, 0] if rows.shape[1] == 1 else rows
                for at, row in zip(column.ravel().tolist(), values, strict=True):
                    new[at + shift] = row
            return lambda: self._assign(array, new)

        return compute

    def _assign(self, variable: ir.Variable, leaves: list[Leaf]) -> None:
        place = self._routine.place(ir.Address(None, self._span, variable))
        value = leaves[0] if is_leaf(variable.type) else leaves
        storer(self._machine, place, None, lambda: value)()


def _leaf(row: np.ndarray) -> Leaf:
    return row[0] if len(row) == 1 else row
