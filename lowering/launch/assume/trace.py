"""Runs a kernel once on terms: both sides of each branch, and one turn of each loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from grammar import ir
from grammar.diagnostics import Unsupported
from grammar.frozen import frozen
from grammar.types import (
    BOOL,
    U32,
    Array,
    Matrix,
    Pointer,
    Struct,
    Type,
    Vector,
    runtime_array,
    scalar_type,
    scalars_of,
    size_of,
    stride_of,
)
from lowering.launch.assume.operators import Operators, Value, filled, lanewise, leaves
from lowering.launch.assume.terms import Access, Id, Path, Term, Trace, Unknown, plain
from lowering.launch.step import DEFAULT_SUBGROUP_SIZE, Draft

MAX_TERMS = 400_000
AXIS_PACE = 1e6


@frozen
class _Local:
    """A pointer into a variable whose value is followed."""

    variable: ir.Variable
    indices: tuple[Term, ...] = ()


@frozen
class _Remote:
    """A pointer into a buffer."""

    variable: ir.Variable
    address: Term


def trace_kernels(drafts: Sequence[Draft]) -> Trace:
    """One trace of all `drafts`, so that entry points agree on the uniforms that they share."""
    trace = Trace()
    for draft in drafts:
        _Tracer(trace, draft).run()
    trace.settle()
    return trace


class _Tracer(Operators):
    def __init__(self, trace: Trace, draft: Draft) -> None:
        super().__init__(trace)
        self.draft = draft
        self.symbols: dict[ir.Symbol, Any] = {}
        self.variables: dict[ir.Variable, Value] = {}
        self.path: Path = ()
        self.returns: list[tuple[Path, Value]] = []
        # The variables as they are at each jump out of the innermost loop or switch.
        self.jumps: list[dict[ir.Variable, Value]] = []
        self.depth = 0
        self.is_choosing_value = False  # in a called function, and outside its loops

    def run(self) -> None:
        entry = self.draft.entry
        followed = dict.fromkeys(parameter.variable for parameter in self.draft.parameters)
        for variable in entry.variables:
            if variable in followed:
                self.variables[variable] = self._uniform(variable)
            elif variable.slot is None:
                self._declare(variable, variable.initializer)
        sizes = tuple(self.value(size) for size in entry.workgroup_size)
        self.trace.counts += sizes
        ids = self._ids(sizes)
        for symbol in entry.function.parameters:
            self.symbols[symbol] = ids.get(symbol.builtin or "") or self._id(None, None, 1)
        self.block(entry.function.body)

    def _id(
        self, count: Term | None, usual: Term | None, pace: float, axis: int | None = None
    ) -> Term:
        return self.trace.term("id", U32, value=Id(count, usual, pace, axis))

    def _ids(self, sizes: tuple[Term, ...]) -> dict[str, Value]:
        """The ids are taken as independent of each other, which keeps their ranges simple."""
        given = self.draft.workgroups
        groups = tuple(map(self.const, given or (1, 1, 1)))
        times = partial(self.binary, "*")
        lanes = self.const(self.draft.subgroup_size or DEFAULT_SUBGROUP_SIZE)

        def axes(counts: Sequence[Term], is_exact: bool, pace: float) -> tuple[Term, ...]:
            return tuple(
                self._id(count if is_exact else None, count, pace * AXIS_PACE**axis, axis)
                for axis, count in enumerate(counts)
            )

        return {
            "global_invocation_id": axes(lanewise(times, sizes, groups), bool(given), 1),
            "local_invocation_id": axes(sizes, True, 1),
            "workgroup_id": axes(groups, bool(given), 2),
            "num_workgroups": groups,
            "local_invocation_index": self._id(reduce(times, sizes), None, 1),
            "subgroup_size": lanes,
            "subgroup_invocation_id": self._id(lanes, None, 1),
        }

    def _uniform(self, variable: ir.Variable) -> Value:
        scalars: dict[int, Term] = {}
        for field in self.draft.parameters:
            for index, offset in enumerate(field.offsets if field.variable is variable else ()):
                if field.values is not None:
                    scalars[offset] = self.const(field.values[index], field.scalar)
                elif field.maximum is not None:
                    value = Id(self.const(field.maximum + 1), None, AXIS_PACE**3, is_dynamic=True)
                    scalars[offset] = self.trace.term("id", U32, value=value)
                else:
                    unknown = Unknown(variable, field.scalar, offset)
                    scalars[offset] = self.trace.term("unknown", field.scalar, value=unknown)
        ordered = (scalars[offset] for offset, _ in scalars_of(variable.type))

        def tree(type_: Type) -> Value:
            if isinstance(type_, Struct):
                return tuple(tree(member.type) for member in type_.members)
            if isinstance(type_, Vector | Matrix | Array):
                return tuple(tree(type_.element) for _ in range(type_.count or 1))
            return next(ordered)

        return tree(variable.type)

    def _declare(self, variable: ir.Variable, value: ir.Expression | None) -> None:
        type_ = variable.type
        if isinstance(type_, Array) and type_.override_count:
            self.trace.counts.append(self.value(type_.override_count))
        self.variables[variable] = (
            self.value(value) if value else filled(type_, partial(self.const, 0))
        )

    def block(self, block: ir.Block) -> bool:
        """Whether control can reach the end of `block`."""
        return all(map(self.statement, block))

    def statement(self, statement: ir.Statement) -> bool:
        if len(self.trace.terms) > MAX_TERMS:
            raise Unsupported(
                "the kernel is too large to work out its unsaid values; "
                f"the limit is {MAX_TERMS:,} operations",
                statement.span,
                help="give every uniform and override a value",
            )
        match statement:
            case ir.Let():
                self.symbols[statement.symbol] = self.value(statement.value)
            case ir.Declare():
                self._declare(statement.variable, statement.value)
            case ir.Store():
                pointer = self.value(statement.pointer)
                self._store(pointer, self.value(statement.value), statement.value.type)
            case ir.Evaluate():
                self.value(statement.value)
            case ir.If():
                condition = self.value(statement.condition)
                return self._branch(
                    [(condition, statement.then), (self.unary("!", condition), statement.otherwise)]
                )
            case ir.Switch():
                self._switch(statement)
            case ir.Loop():
                self._loop(statement)
            case ir.Return():
                self.returns.append((self.path, statement.value and self.value(statement.value)))
                return False
            case _:
                self.jumps.append(dict(self.variables))
                return False
        return True

    def _branch(self, arms: Sequence[tuple[Term, ir.Block]]) -> bool:
        before, path = self.variables, self.path
        ends = []
        for condition, block in arms:
            self.variables, self.path = dict(before), (*path, condition)
            self.trace.tests.append(condition)
            if self.block(block):
                ends.append((condition, self.variables, self.path))
            elif not self.is_choosing_value:
                self.trace.exits.append(condition)
        self.path = ends[0][2] if len(ends) == 1 else path
        self.variables = ends[-1][1] if ends else before
        for condition, variables, _ in ends[:-1]:
            self._merge(variables, condition)
        return bool(ends)

    def _merge(self, variables: Mapping[ir.Variable, Value], condition: Term) -> None:
        for variable, value in self.variables.items():
            if variables.get(variable, value) is not value:
                merged = lanewise(self.select, value, variables[variable], condition)
                self.variables[variable] = merged

    def _switch(self, switch: ir.Switch) -> None:
        selector = self.value(switch.selector)

        def among(values: Sequence[int]) -> Term:
            tests = (self.binary("==", selector, self.const(v, selector.scalar)) for v in values)
            return reduce(partial(self.binary, "||"), tests, self.const(False, BOOL))

        def condition(case: ir.Case) -> Term:
            if not case.is_default:
                return among(case.values)
            others = [v for other in switch.cases if other is not case for v in other.values]
            return self.unary("!", among(others))

        path, first_jump = self.path, len(self.jumps)
        self._branch([(condition(case), case.body) for case in switch.cases])
        for variables in self.jumps[first_jump:]:
            self._merge(variables, self.other(BOOL, selector))
        self.path = path

    def _loop(self, loop: ir.Loop) -> None:
        path, outer_jumps, self.jumps = self.path, self.jumps, []
        was_choosing, self.is_choosing_value = self.is_choosing_value, False
        self.depth += 1
        turn = self._id(None, None, 2.0**-self.depth)
        before = self.variables
        heads = {
            variable: lanewise(lambda term: self.trace.term("carried", term.scalar, term), value)
            for variable, value in before.items()
            if variable.slot is None
        }
        self.variables = {**before, **heads}
        # A loop's own condition is its first statement.
        goes_on = self.block(loop.body[:1])
        self.trace.loops.append(self.path)
        if goes_on:
            self.block(loop.body[1:])
        jumps, last = self.jumps, dict(self.variables)
        self.block(loop.continuing)
        if loop.break_if:
            condition = self.value(loop.break_if)
            self.trace.tests.append(condition)
            self.trace.exits.append(condition)
        after = dict(before)
        for variable, head in heads.items():
            others = [v[variable] for v in (last, *jumps) if v.get(variable, head) is not head]
            after[variable] = lanewise(
                partial(_close, turn), head, self.variables[variable], *others
            )
        self.variables, self.path, self.jumps = after, path, outer_jumps
        self.is_choosing_value = was_choosing
        self.depth -= 1

    def value(self, node: ir.Expression) -> Any:
        match node:
            case ir.Literal():
                return self.literal(node.value, node.type)
            case ir.Use():
                return self.symbols[node.symbol]
            case ir.OverrideUse():
                return self._override(node.override)
            case ir.Address() if node.variable in self.variables:
                return _Local(node.variable)
            case ir.Address():
                return _Remote(node.variable, self.const(0))
            case ir.Load():
                return self._load(self.value(node.pointer), node.type)
            case ir.Index():
                return self._part(node.base, self.value(node.index))
            case ir.Field():
                return self._part(node.base, self.const(node.index))
            case ir.Swizzle():
                lanes = self.value(node.base)
                return tuple(lanes[lane] for lane in node.lanes)
            case ir.Unary():
                return lanewise(partial(self.unary, node.op), self.value(node.operand))
            case ir.Binary():
                return self._binary(node)
            case ir.Construct():
                return self._construct(node)
            case ir.Convert():
                scalar = scalar_type(node.type)
                return lanewise(lambda term: self.convert(term, scalar), self.value(node.operand))
            case ir.Builtin():
                return self._builtin(node)
            case ir.Call():
                return self._call(node)
        raise AssertionError(node)

    def _override(self, override: ir.Override) -> Term:
        if override in self.draft.overrides:
            return self.const(self.draft.overrides[override], override.type)
        if override.default:
            return self.value(override.default)
        return self.trace.term("unknown", override.type, value=Unknown(override, override.type))

    def _part(self, base: ir.Expression, index: Term) -> Any:
        whole = self.value(base)
        if isinstance(whole, _Remote):
            assert isinstance(base.type, Pointer)
            type_ = base.type.target
            if isinstance(type_, Struct):
                offset = self.const(type_.members[index.value].offset)
            else:
                assert isinstance(type_, Vector | Matrix | Array)
                offset = self.binary("*", index, self.const(stride_of(type_)))
            return replace(whole, address=self.binary("+", whole.address, offset))
        if index.op != "const":
            self.trace.indices.append(index)
        if isinstance(whole, _Local):
            return replace(whole, indices=(*whole.indices, index))
        return self.pick(index, whole)

    def _access(self, pointer: _Remote, type_: Type, is_store: bool, is_atomic: bool) -> None:
        self.trace.accesses.append(
            Access(
                pointer.variable, pointer.address, size_of(type_), is_store, is_atomic, self.path
            )
        )

    def _load(self, pointer: _Local | _Remote, type_: Type | None) -> Value:
        if isinstance(pointer, _Local):
            whole = self.variables[pointer.variable]
            return reduce(lambda value, index: self.pick(index, value), pointer.indices, whole)
        self._access(pointer, type_ or U32, is_store=False, is_atomic=False)
        name = pointer.variable.name
        return filled(type_, lambda s: self.trace.term("load", s, pointer.address, value=name))

    def _store(
        self, pointer: _Local | _Remote, value: Value, type_: Type | None, is_atomic: bool = False
    ) -> None:
        if isinstance(pointer, _Remote):
            self._access(pointer, type_ or U32, is_store=True, is_atomic=is_atomic)
            self.trace.results += leaves(value)
            return

        def stored(old: Value, indices: Sequence[Term]) -> Value:
            if not indices:
                return value
            index, *inner = indices
            if index.op == "const" and len(old) > 1:
                return tuple(stored(p, inner) if n == index.value else p for n, p in enumerate(old))
            maybe = self.other(BOOL, index)
            return tuple(lanewise(self.select, part, stored(part, inner), maybe) for part in old)

        new = stored(self.variables[pointer.variable], pointer.indices)
        if pointer.variable.space == "workgroup":
            # Another invocation may be the one that stores it.
            new = lanewise(lambda term: self.trace.term("other", term.scalar, term), new)
        self.variables[pointer.variable] = new

    def _binary(self, node: ir.Binary) -> Value:
        left, right = self.value(node.left), self.value(node.right)
        if isinstance(node.left.type, Matrix) or isinstance(node.right.type, Matrix):
            return self.other(node.type, (left, right))
        result = lanewise(partial(self.binary, node.op), left, right)
        if node.op in ("-", "/", "%"):
            self.trace.arithmetic += ((term, self.path) for term in leaves(result))
        return result

    def _construct(self, node: ir.Construct) -> Value:
        parts = tuple(self.value(part) for part in node.parts)
        if isinstance(node.type, Vector):
            lanes = tuple(leaves(parts))
            return lanes * (node.type.count // len(lanes))
        return self.other(node.type, parts) if isinstance(node.type, Matrix) else parts

    def _builtin(self, node: ir.Builtin) -> Value:
        arguments = [self.value(argument) for argument in node.arguments]
        if not arguments or not isinstance(arguments[0], _Local | _Remote):
            return self.builtin(node.name, node.type, arguments)
        pointer, *operands = arguments
        if node.name == "arrayLength":
            return self._length(pointer.variable)
        old = None if node.name == "atomicStore" else self._load(pointer, _target(node))
        if operands:
            new = self.other(_target(node), (old, *operands))
            self._store(pointer, new, U32, is_atomic=True)
        return self.other(node.type, old) if operands else old

    def _length(self, variable: ir.Variable) -> Term:
        if variable.name not in self.draft.sizes:
            return self.trace.term("unknown", U32, value=Unknown(variable, U32))
        offset, stride = runtime_array(variable.type)
        return self.const((self.draft.sizes[variable.name] - offset) // stride)

    def _call(self, call: ir.Call) -> Value:
        arguments = [self.value(argument) for argument in call.arguments]
        self.symbols.update(zip(call.function.parameters, arguments, strict=True))
        path, outer_returns, self.returns = self.path, self.returns, []
        was_choosing, self.is_choosing_value = self.is_choosing_value, call.type is not None
        self.block(call.function.body)
        self.is_choosing_value = was_choosing
        returns, self.returns, self.path = self.returns, outer_returns, path
        if call.type is None or not returns:
            return self.other(call.type, ())
        result = returns[-1][1]
        for where, value in reversed(returns[:-1]):
            taken = reduce(partial(self.binary, "&&"), where[len(path) :], self.const(True, BOOL))
            result = lanewise(self.select, result, value, taken)
        return result


def _target(node: ir.Builtin) -> Type:
    pointer = node.arguments[0].type
    assert isinstance(pointer, Pointer)
    return pointer.target


def _close(turn: Term, head: Term, after: Term, *others: Term) -> Term:
    """Say what a loop does to the variable that is `head` at its top and `after` at its bottom.

    Returns its value once the loop is over.
    """
    first = head.operands[0]
    after = plain(after)
    changes = [term for term in map(plain, others) if term is not head and term is not after]
    if after is head and not changes:
        head.op = "same" if len(head.operands) == 1 else "carried"
        return first if head.op == "same" else head
    head.op, head.operands = "carried", (*head.operands, after, *changes)
    if after.op in ("+", "-") and not changes:
        left, right = map(plain, after.operands)
        step = right if left is head else left if right is head and after.op == "+" else None
        if step:
            head.operands, head.value = (first, step), (turn, -1 if after.op == "-" else 1)
    return head
