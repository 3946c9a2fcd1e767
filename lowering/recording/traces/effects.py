"""What an entry point does with its bindings, as far as its text tells without any sizes.

Everything here errs on one side: a binding may be said to be loaded, stored or steered when at
run time it is not, and never the reverse.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from grammar import ir
from grammar.frozen import frozen
from grammar.types import Pointer, Struct, size_of
from grammar.walk import children

Roots = frozenset[ir.Variable]


@frozen
class Part:
    """Bytes `start` to `end` of a variable: one member of a struct, or all of it."""

    variable: ir.Variable
    start: int
    end: int


@frozen
class Effects:
    """`steering` has, for each stored variable, the parts that decide where its stores go.

    `used` parts are loaded at all, and `shaping` ones reach an index or a condition. The length
    of a `measured` variable is asked for.
    """

    used: frozenset[Part]
    shaping: frozenset[Part]
    steering: Mapping[ir.Variable, frozenset[Part]]
    measured: Roots

    def loads(self, variable: ir.Variable) -> bool:
        return any(part.variable is variable for part in self.used)

    def stores(self, variable: ir.Variable) -> bool:
        return variable in self.steering


def covers(parts: Iterable[Part], variable: ir.Variable, offset: int) -> bool:
    return any(part.variable is variable and part.start <= offset < part.end for part in parts)


def effects_of(entry: ir.EntryPoint) -> Effects:
    flow = Flow()
    flow.call(entry.function, (), set())
    return Effects(
        frozenset(flow.used),
        flow.parts_behind(flow.shaping),
        {variable: flow.parts_behind(nodes) for variable, nodes in flow.steering.items()},
        frozenset(flow.measured),
    )


def whole(variable: ir.Variable) -> Part:
    return Part(variable, 0, size_of(variable.type))


class Flow:
    """A graph of what depends on what, in any order of statements.

    Its nodes are symbols, local variables, functions (for their results), loops and switches
    (for their exits), function bodies (for their returns), and `Part`s of bindings.
    """

    def __init__(self) -> None:
        self.depends: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self.pointers: dict[ir.Symbol, Roots] = {}
        self.copies: dict[ir.Symbol, ir.Variable] = {}  # `let p = params;`
        self.visited: set[tuple[ir.Function, tuple[Roots, ...]]] = set()
        self.used: set[Part] = set()
        self.measured: set[ir.Variable] = set()
        self.shaping: set[Hashable] = set()
        self.steering: defaultdict[ir.Variable, set[Hashable]] = defaultdict(set)

    def parts_behind(self, nodes: set[Hashable]) -> frozenset[Part]:
        seen, pending = set(nodes), list(nodes)
        while pending:
            fresh = self.depends[pending.pop()] - seen
            seen |= fresh
            pending += fresh
        return frozenset(node for node in seen if isinstance(node, Part))

    def roots(self, pointer: ir.Expression) -> Roots:
        match pointer:
            case ir.Address(variable=variable):
                return frozenset([variable])
            case ir.Use(symbol=symbol):
                return self.pointers.get(symbol, frozenset())
            case ir.Index(base=base) | ir.Field(base=base) if isinstance(base.type, Pointer):
                return self.roots(base)
        return frozenset()

    def record_behind(self, base: ir.Expression) -> ir.Variable | None:
        """The read-only binding that `base` is, as a pointer or as a value."""
        match base:
            case ir.Address(variable=variable) | ir.Load(pointer=ir.Address(variable=variable)):
                return variable if variable.slot and not variable.writable else None
            case ir.Use(symbol=symbol):
                return self.copies.get(symbol)
        return None

    def member(self, path: ir.Expression) -> Part | None:
        """The member of a read-only binding in which a chain of accesses stays."""
        if not isinstance(path, ir.Index | ir.Field):
            return None
        variable = self.record_behind(path.base)
        if variable and isinstance(variable.type, Struct) and isinstance(path, ir.Field):
            member = variable.type.members[path.index]
            return Part(variable, member.offset, member.offset + size_of(member.type))
        return self.member(path.base)

    def load(self, pointer: ir.Expression) -> set[Hashable]:
        member = self.member(pointer)
        roots = self.roots(pointer)
        parts = {member} if member else {whole(root) for root in roots if root.slot}
        self.used |= parts
        return {*parts, *(root for root in roots if not root.slot)}

    def store(self, pointer: ir.Expression, value: set[Hashable], control: set[Hashable]) -> None:
        where = self.value(pointer, control) | control
        for root in self.roots(pointer):
            if root.slot:
                self.steering[root] |= where
            else:
                self.depends[root] |= where | value

    def value(self, node: ir.Expression, control: set[Hashable]) -> set[Hashable]:
        """What a value depends on. For a pointer, that is what its indices depend on."""
        match node:
            case ir.Use(symbol=symbol) if symbol in self.copies:
                is_pointer = isinstance(symbol.type, Pointer)
                return set() if is_pointer else self.note_use(whole(self.copies[symbol]))
            case ir.Use(symbol=symbol):
                return {symbol}
            case ir.Field(base=base) if self.record_behind(base) and (part := self.member(node)):
                return set() if isinstance(node.type, Pointer) else self.note_use(part)
            case ir.Load(pointer=pointer):
                return self.load(pointer) | self.value(pointer, control)
            case ir.Index(base=base, index=index):
                position = self.value(index, control)
                self.shaping |= position
                return self.value(base, control) | position
            case ir.Call(function=function, arguments=arguments):
                return self.call(function, arguments, control)
            case ir.Builtin(name=name, arguments=(first, *rest)) if self.roots(first):
                return self.access(name, first, rest, control)
        sources: set[Hashable] = set()
        for child in children(node):
            assert isinstance(child, ir.Expression)
            sources |= self.value(child, control)
        return sources

    def note_use(self, part: Part) -> set[Hashable]:
        self.used.add(part)
        return {part}

    def access(
        self, name: str, pointer: ir.Expression, rest: list[ir.Expression], control: set[Hashable]
    ) -> set[Hashable]:
        """A built-in that takes a pointer: an atomic, `arrayLength` or `workgroupUniformLoad`."""
        if name == "arrayLength":
            self.measured |= self.roots(pointer)
            return set()
        operands = {source for operand in rest for source in self.value(operand, control)}
        if rest:
            self.store(pointer, operands, control)
        loaded = set() if name == "atomicStore" else self.load(pointer)
        return loaded | self.value(pointer, control)

    def call(
        self, function: ir.Function, arguments: tuple[ir.Expression, ...], control: set[Hashable]
    ) -> set[Hashable]:
        values = [self.value(argument, control) for argument in arguments]
        targets = tuple(map(self.roots, arguments))
        for parameter, value, roots in zip(function.parameters, values, targets, strict=False):
            self.depends[parameter] |= value
            self.pointers[parameter] = roots
        running = (function, "running")
        self.depends[running] |= control
        if (function, targets) not in self.visited:
            self.visited.add((function, targets))
            self.block(function.body, {running}, Exits(function, running))
        return {function}

    def block(self, body: ir.Block, control: set[Hashable], exits: Exits) -> None:
        for statement in body:
            self.statement(statement, control, exits)

    def condition(self, test: ir.Expression, control: set[Hashable]) -> set[Hashable]:
        sources = self.value(test, control)
        self.shaping |= sources
        return control | sources

    def statement(self, node: ir.Statement, control: set[Hashable], exits: Exits) -> None:
        match node:
            case ir.Let(symbol=symbol, value=value):
                self.pointers[symbol] = self.roots(value)
                record = self.record_behind(value)
                if record and isinstance(record.type, Struct):
                    self.copies[symbol] = record
                else:
                    self.depends[symbol] |= self.value(value, control)
            case ir.Declare(variable=variable, value=ir.Expression() as value):
                self.depends[variable] |= self.value(value, control)
            case ir.Store(pointer=pointer, value=value):
                self.store(pointer, self.value(value, control), control)
            case ir.Evaluate(value=value):
                self.value(value, control)
            case ir.If(condition=test, then=then, otherwise=otherwise):
                self.block(then + otherwise, self.condition(test, control), exits)
            case ir.Switch(selector=selector, cases=cases):
                body = tuple(statement for case in cases for statement in case.body)
                self.block(body, self.condition(selector, control), exits)
            case ir.Loop(body=body, continuing=continuing, break_if=test):
                inner = Exits(exits.function, exits.running, node)
                self.block(body + continuing, control | {node}, inner)
                if test is not None:
                    self.depends[node] |= self.condition(test, control)
            case ir.Break() | ir.Continue():
                self.depends[exits.loop or exits.running] |= control
            case ir.Return(value=value):
                self.depends[exits.running] |= control
                self.depends[exits.function] |= control - {exits.running}
                if value is not None:
                    self.depends[exits.function] |= self.value(value, control)


@frozen
class Exits:
    """The nodes that a `return`, `break` or `continue` makes depend on its conditions."""

    function: ir.Function
    running: Hashable
    loop: ir.Loop | None = None
