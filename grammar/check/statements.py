"""Function bodies: statements checked, and brought to the few forms of the IR."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from grammar import ir
from grammar.check import operators
from grammar.check.builtins import call_builtin
from grammar.check.conversions import coerce, common_scalar, type_of
from grammar.check.expressions import Expressions, Reference, SwizzleView, load, require_constant
from grammar.check.properties import enforce_value_limit, is_constructible
from grammar.check.type_names import address_space
from grammar.constants.fold import is_foldable
from grammar.constants.numbers import ABSTRACT_INT
from grammar.diagnostics import InvalidSource, Span, Unsupported
from grammar.source import syntax
from grammar.types import BOOL, I32, U32, Atomic, Pointer, Type
from grammar.walk import walk

_TOO_EARLY = {
    syntax.Continuing: "`continuing` must come last in a `loop`",
    syntax.BreakIf: "`break if` must come last in a `continuing` block",
}


class Statements:
    """Checks the body of one function, which returns `result`."""

    def __init__(self, expressions: Expressions, result: Type | None) -> None:
        self._expressions = expressions
        self._scope = expressions.scope
        self._result = result
        self._enclosing: list[str] = []  # "loop", "switch" and "continuing", outermost first

    def sequence(self, nodes: Iterable[syntax.Node | None]) -> ir.Block:
        """Statements in the current scope."""
        statements: list[ir.Statement] = []
        for node in nodes:
            if node is not None:
                with self._scope.depth.descend(node.span):
                    statements += self._statement(node)
        return tuple(statements)

    def _block(self, node: syntax.Block) -> ir.Block:
        with self._scope.block():
            return self.sequence(node.statements)

    @contextmanager
    def _inside(self, construct: str) -> Iterator[None]:
        self._enclosing.append(construct)
        with self._scope.block():
            yield
        self._enclosing.pop()

    def _statement(self, node: syntax.Node) -> ir.Block:
        match node:
            case syntax.Value():
                return self._declaration(node)
            case syntax.Assign():
                return self._assignment(node)
            case syntax.Call():
                return self._call(node)
            case syntax.Block():
                return self._block(node)
            case syntax.If():
                condition, then = self._condition(node.condition), self._block(node.then)
                return (ir.If(node.span, condition, then, self.sequence([node.otherwise])),)
            case syntax.Switch():
                return (self._switch(node),)
            case syntax.Loop():
                return (self._loop(node),)
            case syntax.For():
                return self._for(node)
            case syntax.Jump():
                return (self._jump(node),)
            case syntax.ConstAssert():
                check_assertion(node, self._expressions)
                return ()
        raise InvalidSource(_TOO_EARLY[type(node)], node.span)

    def _condition(self, node: syntax.Node) -> ir.Expression:
        return coerce(self._expressions.value(node), BOOL, "the condition")

    def _declaration(self, node: syntax.Value) -> ir.Block:
        type_, value = self._expressions.declared(node)
        if value is not None and node.keyword == "const":
            self._scope.declare(node, require_constant(value, f"the value of `{node.name}`"))
            return ()
        if value is not None and node.keyword == "let":
            symbol = ir.Symbol(node.name, type_, node.span)
            self._scope.declare(node, symbol)
            return (ir.Let(node.span, symbol, value),)
        if node.template and address_space(node.template)[0] != "function":
            raise InvalidSource(
                "a variable in this address space must be declared outside functions", node.span
            )
        if not is_constructible(type_):
            raise InvalidSource(f"a function's variable cannot hold {type_}", node.span)
        enforce_value_limit(type_, node.span)
        variable = ir.Variable(node.name, type_, "function", node.span)
        self._scope.declare(node, variable)
        return (ir.Declare(node.span, variable, value),)

    def _assignment(self, node: syntax.Assign) -> ir.Block:
        span = node.span
        place = self._place(node.target) if node.target else None
        value = (
            self._expressions.value(node.value) if node.value else ir.Literal(ABSTRACT_INT, span, 1)
        )
        if place is None:
            return () if isinstance(value, ir.Literal) else (ir.Evaluate(span, value),)
        if isinstance(place, SwizzleView):
            return _assign_lanes(place, node, value)
        if isinstance(place.type.target, Atomic):
            if node.op is not None:
                raise InvalidSource(
                    "an operator cannot update an atomic", span, help="use `atomicAdd` or the like"
                )
            # wgpu allows it.
            return (ir.Evaluate(span, call_builtin("atomicStore", [place.pointer, value], span)),)
        if node.value is None and place.type.target not in (I32, U32):
            raise InvalidSource(f"`++` and `--` need i32 or u32, not {place.type.target}", span)
        before: ir.Block = ()
        if node.op is not None:
            if _may_have_effects(place.pointer):
                before, place = _pinned(place)
            value = operators.binary(node.op, load(place), value, span)
        value = coerce(value, place.type.target, "the assigned value")
        return *before, ir.Store(span, place.pointer, value)

    def _place(self, node: syntax.Node) -> Reference | SwizzleView:
        place = self._expressions.operand(node)
        if not isinstance(place, Reference | SwizzleView):
            advice = "only a `var` can change; a `let`, a `const` and a parameter cannot"
            if isinstance(place.type, Pointer):
                advice = "write through a pointer with `*`"
            raise InvalidSource("this cannot be assigned to", node.span, help=advice)
        pointer = (place.vector if isinstance(place, SwizzleView) else place).type
        if not pointer.writable:
            raise InvalidSource(
                f"this {pointer.space} buffer is read-only",
                node.span,
                help="declare it as `var<storage, read_write>`",
            )
        return place

    def _call(self, node: syntax.Call) -> ir.Block:
        if node.callee.name == "print" and self._scope.lookup(node.callee) is None:
            # Chromium's aid to debugging. Only the effects of its argument remain.
            return self.sequence(
                syntax.Assign(node.span, None, None, one) for one in node.arguments
            )
        value = self._expressions.call(node)
        if not isinstance(value, ir.Call | ir.Builtin) or is_foldable(value):
            raise InvalidSource(
                f"the result of `{node.callee.name}` is not used",
                node.span,
                help="assign it, or drop it with `_ =`",
            )
        return (ir.Evaluate(node.span, value),)

    def _switch(self, node: syntax.Switch) -> ir.Switch:
        selector = self._expressions.value(node.selector)
        labels = [
            [self._expressions.constant(one, "a case") for one in clause.selectors if one]
            for clause in node.clauses
        ]
        scalar = common_scalar([selector, *(one for row in labels for one in row)], (I32, U32))
        if scalar is None:
            raise InvalidSource(
                "type mismatch: a switch and its cases must be all i32 or all u32", node.span
            )
        if sum(clause.selectors.count(None) for clause in node.clauses) != 1:
            raise InvalidSource("a switch needs exactly one `default`", node.span)
        cases, seen = [], set()
        for clause, row in zip(node.clauses, labels, strict=True):
            values = []
            for label in row:
                coerce(label, scalar, "a case")
                assert isinstance(label.value, int)
                if label.value in seen:
                    raise InvalidSource(f"the case {label.value} appears twice", label.span)
                seen.add(label.value)
                values.append(label.value)
            with self._inside("switch"):
                body = self.sequence(clause.body.statements)
            cases.append(ir.Case(tuple(values), None in clause.selectors, body))
        return ir.Switch(node.span, coerce(selector, scalar, "the selector"), tuple(cases))

    def _loop(self, node: syntax.Loop) -> ir.Loop:
        nodes = node.body.statements
        tail = nodes[-1] if nodes and isinstance(nodes[-1], syntax.Continuing) else None
        with self._inside("loop"):
            if tail is None:
                return ir.Loop(node.span, self.sequence(nodes), (), None)
            body = self.sequence(nodes[:-1])
            nodes = tail.body.statements
            last = nodes[-1] if nodes and isinstance(nodes[-1], syntax.BreakIf) else None
            with self._inside("continuing"):
                continuing = self.sequence(nodes[:-1] if last else nodes)
                break_if = self._condition(last.condition) if last else None
        return ir.Loop(node.span, body, continuing, break_if)

    def _for(self, node: syntax.For) -> ir.Block:
        with self._inside("loop"):
            start = self.sequence([node.start])
            test: ir.Block = ()
            if node.condition is not None:
                span = node.condition.span
                test = (ir.If(span, self._condition(node.condition), (), (ir.Break(span),)),)
            update = self.sequence([node.update])
            return *start, ir.Loop(node.span, test + self._block(node.body), update, None)

    def _jump(self, node: syntax.Jump) -> ir.Statement:
        if node.keyword == "discard":
            raise Unsupported(
                "`discard` belongs to fragment shaders", node.span, help="use `return`"
            )
        targets = {"break": ("loop", "switch"), "continue": ("loop",), "return": ()}[node.keyword]
        nearest = next((c for c in reversed(self._enclosing) if c in (*targets, "continuing")), "")
        if nearest == "continuing":
            raise InvalidSource(f"`{node.keyword}` cannot leave a `continuing` block", node.span)
        if node.keyword == "return":
            return self._return(node.value, node.span)
        if not nearest:
            raise InvalidSource(
                f"`{node.keyword}` is outside any {' or '.join(targets)}", node.span
            )
        return ir.Break(node.span) if node.keyword == "break" else ir.Continue(node.span)

    def _return(self, node: syntax.Node | None, span: Span) -> ir.Return:
        if node is None and self._result is None:
            return ir.Return(span, None)
        if node is None or self._result is None:
            raise InvalidSource(f"this function returns {self._result or 'no value'}", span)
        return ir.Return(span, coerce(self._expressions.value(node), self._result, "the result"))


def check_assertion(node: syntax.ConstAssert, expressions: Expressions) -> None:
    condition = expressions.constant(node.condition, "an assertion")
    coerce(condition, BOOL, "an assertion")
    if not condition.value:
        raise InvalidSource("this `const_assert` fails", node.span)


def _pinned(place: Reference) -> tuple[ir.Block, Reference]:
    """A statement that computes the indices of `place` once, and the place that they name."""
    span = place.pointer.span
    symbol = ir.Symbol("place", place.type, span)
    pinned = Reference(ir.Use(place.type, span, symbol), place.type)
    return (ir.Let(span, symbol, place.pointer),), pinned


def _assign_lanes(view: SwizzleView, node: syntax.Assign, value: ir.Expression) -> ir.Block:
    """`v.zx = value` stores one lane after the other, once all of `value` is known."""
    span, old = node.span, load(view)
    if node.value is None:
        raise InvalidSource(f"`++` and `--` need i32 or u32, not {old.type}", span)
    if len(set(view.lanes)) < len(view.lanes):
        raise InvalidSource("a swizzle that is assigned to cannot repeat a component", view.span)
    before, vector = _pinned(view.vector)
    view = replace(view, vector=vector)
    if node.op is not None:
        value = operators.binary(node.op, load(view), value, span)
    symbol = ir.Symbol("lanes", type_of(old), span)
    statements = [*before, ir.Let(span, symbol, coerce(value, symbol.type, "the assigned value"))]
    for number in range(len(view.lanes)):
        index = ir.Literal(I32, span, number)
        lane = view.lane(index, span)
        part = ir.Index(lane.type.target, span, ir.Use(symbol.type, span, symbol), index)
        statements.append(ir.Store(span, lane.pointer, part))
    return tuple(statements)


def _may_have_effects(value: ir.Expression) -> bool:
    return any(isinstance(n, ir.Call | ir.Builtin) and not is_foldable(n) for n in walk(value))
