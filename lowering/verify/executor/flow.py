"""Where the contents of buffers can flow in a kernel, whatever the order of its statements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

from grammar import ir
from grammar.types import BOOL, F16, F32, I32, U32, Pointer, Scalar, scalar_type, scalar_types
from grammar.walk import children, closure, reachable, walk
from lowering.launch.step import Step
from lowering.verify.executor.subgroups import is_collective

Source = tuple[str, Scalar]
"""The scalars of one type in one buffer."""
Carrier = ir.Symbol | ir.Variable | ir.Function | Source
Operands = Callable[[ir.Expression], Iterable[ir.Expression]]


class Role(Enum):
    INDEX = auto()
    STORE_INDEX = auto()  # of a storage buffer, in a store that is not atomic
    CONDITION = auto()
    LOOP_BOUND = auto()
    BITS = auto()  # taken apart into fields
    HALVES = auto()  # holds f16 values
    FLOAT_BITS = auto()  # holds f32 or bfloat16 values
    RESTRICTED = auto()  # given to a function that is not defined for every number


STEERING = {Role.INDEX, Role.CONDITION, Role.LOOP_BOUND}
_RESTRICTED = {"sqrt", "inverseSqrt", "log", "log2", "pow", "asin", "acos", "acosh", "atanh"}
_ON_BITS = ("unpack", "dot4", "extractBits", "count", "reverseBits", "first")
_SUBGROUP_VALUES = {"subgroup_size", "subgroup_invocation_id", "subgroup_id", "num_subgroups"}


class Flow:
    """What a step does with its variables.

    `written` are the variables that it may store to, and `roles` the uses of each source.
    `assigned` has the expressions that each name, variable or function may take its value from.
    `floored` are the f32 divisions whose result is rounded to a whole number.
    `entangled`: what one workgroup writes cannot be told without running all the others.
    """

    def __init__(self, step: Step) -> None:
        with_parameters = {parameter.variable for parameter in step.parameters}
        self.buffers = tuple(
            variable
            for variable in step.entry.variables
            if variable.space in ("storage", "uniform") and variable not in with_parameters
        )
        self.types = {variable.name: variable.type for variable in self.buffers}
        self.nodes = nodes = list(reachable(step.entry.function))
        self.builtins = frozenset(node.name for node in nodes if isinstance(node, ir.Builtin))
        self.uses_subgroups = any(map(is_collective, self.builtins)) or any(
            parameter.builtin in _SUBGROUP_VALUES for parameter in step.entry.function.parameters
        )
        types = (node.type for node in nodes if isinstance(node, ir.Convert | ir.Binary))
        self.rounds_to_half = any(F16 in scalar_types(type_) for type_ in types)
        self.written: set[ir.Variable] = set()
        self.read: set[ir.Variable] = set()
        self.roles: dict[Source, set[Role]] = defaultdict(set)
        self.assigned: dict[Carrier, list[ir.Expression]] = defaultdict(list)
        self.entangled = False
        self.floored: set[ir.Binary] = set()
        self._plain_words: set[ir.Variable] = set()
        self._bound: dict[ir.Symbol, list[ir.Expression]] = defaultdict(list)
        self._feeds: dict[Carrier, set[Carrier]] = defaultdict(set)
        self._sources: dict[Carrier, set[Source]] = defaultdict(set)
        for node in nodes:
            self._bind(node)
        for symbol, values in list(self._bound.items()):
            for value in values:
                self._connect(symbol, value)
        for node in nodes:
            self._link(node)
        self._propagate()
        for node in nodes:
            self._observe(node)

    def sources(self, expression: ir.Expression) -> set[Source]:
        carriers = self.carriers(expression)
        return {source for carrier in carriers for source in self._sources.get(carrier, ())}

    def results(self, variable: ir.Variable) -> tuple[Scalar, ...]:
        """The types of what is stored. Atomics are integers, but may only ever be given floats."""
        scalars = scalar_types(variable.type)
        is_floats = variable in self.written and variable not in self._plain_words
        return (F32,) if is_floats and scalars in ((I32,), (U32,)) else scalars

    def continues_sum(self, node: ir.Binary) -> bool:
        """May an operand be a sum, or a difference, itself?"""
        values = self._values((node.left, node.right), lambda _: ())
        return any(isinstance(each, ir.Binary) and each.op in ("+", "-") for each in values)

    def _values(
        self, expressions: Iterable[ir.Expression], through: Operands
    ) -> list[ir.Expression]:
        """What `expressions` may be, behind names, variables, calls and what `through` opens."""

        def behind(node: ir.Expression) -> Iterable[ir.Expression]:
            match node:
                case ir.Use() | ir.Call() | ir.Load():
                    return (x for each in self.carriers(node) for x in self.assigned.get(each, ()))
                case ir.Index() | ir.Field() | ir.Swizzle():
                    return (node.base,)
            return node.parts if isinstance(node, ir.Construct) else through(node)

        return closure(expressions, behind)

    def _note_floor(self, operand: ir.Expression) -> None:
        if scalar_type(operand.type) == F32:
            values = self._values([operand], _shifted_or_clamped)
            self.floored.update(
                n
                for n in values
                if isinstance(n, ir.Binary) and n.op == "/" and scalar_type(n.type) == F32
            )

    def _bind(self, node: object) -> None:
        if isinstance(node, ir.Let):
            self._bound[node.symbol].append(node.value)
        elif isinstance(node, ir.Call):
            for parameter, argument in zip(node.function.parameters, node.arguments, strict=True):
                self._bound[parameter].append(argument)

    def _path(self, pointer: ir.Expression) -> list[ir.Expression]:
        """The addresses and indexings from which `pointer` can be made."""

        def bases(node: ir.Expression) -> list[ir.Expression]:
            if isinstance(node, ir.Use):
                return self._bound[node.symbol]
            return [node.base] if isinstance(node, ir.Index | ir.Field) else []

        return closure([pointer], bases)

    def _roots(self, pointer: ir.Expression) -> list[ir.Variable]:
        return [node.variable for node in self._path(pointer) if isinstance(node, ir.Address)]

    def carriers(self, expression: ir.Expression) -> Iterator[Carrier]:
        """What the value is made of. An index chooses a value, and is no part of it."""
        pending: list[object] = [expression]
        while pending:
            match node := pending.pop():
                case ir.Expression(type=Pointer(target=target)):
                    for root in self._roots(node):
                        yield root
                        if root in self.buffers:
                            yield from ((root.name, scalar) for scalar in scalar_types(target))
                case ir.Use():
                    yield node.symbol
                case ir.Call():
                    yield node.function
                case ir.Index():
                    pending.append(node.base)
                case ir.Builtin(name="arrayLength"):
                    pass
                case ir.Expression():
                    pending += children(node)

    def _connect(self, target: Carrier, value: ir.Expression | None) -> None:
        if value is not None:
            self.assigned[target].append(value)
            for carrier in self.carriers(value):
                self._feeds[carrier].add(target)

    def _link(self, node: object) -> None:
        match node:
            case ir.Declare():
                self._connect(node.variable, node.value)
            case ir.Function():
                for inner in walk(node):
                    if isinstance(inner, ir.Return):
                        self._connect(node, inner.value)
            case ir.Load():
                self.read.update(self._roots(node.pointer))
            case ir.Store():
                self._store(node.pointer, node.value)
            case ir.Builtin() if node.name.startswith("atomic"):
                if node.name != "atomicStore":
                    self.read.update(self._roots(node.arguments[0]))
                if node.name != "atomicLoad":
                    self._store(node.arguments[0], node.arguments[-1])
                    self.entangled |= self._in_storage(node.arguments[0])

    def _store(self, pointer: ir.Expression, value: ir.Expression) -> None:
        for root in self._roots(pointer):
            self.written.add(root)
            self._connect(root, value)
            if not self._is_float_bits(value):
                self._plain_words.add(root)

    def _is_float_bits(self, value: ir.Expression) -> bool:
        while isinstance(value, ir.Use) and len(self._bound[value.symbol]) == 1:
            (value,) = self._bound[value.symbol]
        if not isinstance(value, ir.Builtin) or value.name != "bitcast":
            return False
        return scalar_type(value.arguments[0].type) == F32

    def _in_storage(self, pointer: ir.Expression) -> bool:
        return any(root.space == "storage" for root in self._roots(pointer))

    def _propagate(self) -> None:
        for source in (
            (name, x) for name, type_ in self.types.items() for x in scalar_types(type_)
        ):
            start: Carrier = source
            for carrier in closure([start], lambda each: self._feeds.get(each, ())):
                self._sources[carrier].add(source)

    def _use(self, role: Role, *expressions: ir.Expression | None) -> bool:
        sources = [source for each in expressions if each for source in self.sources(each)]
        for source in sources:
            self.roles[source].add(role)
        return bool(sources)

    def _observe(self, node: object) -> None:
        match node:
            case ir.Index():
                self._use(Role.INDEX, node.index)
            case ir.Store() if self._in_storage(node.pointer):
                path = self._path(node.pointer)
                indices = [step.index for step in path if isinstance(step, ir.Index)]
                self.entangled |= self._use(Role.STORE_INDEX, *indices)
            case ir.If():
                self._use(Role.CONDITION, node.condition)
            case ir.Switch():
                self._use(Role.CONDITION, node.selector)
            case ir.Loop():
                exits = (
                    inner.condition
                    for inner in walk(*node.body)
                    if isinstance(inner, ir.If)
                    and any(isinstance(each, ir.Break) for each in inner.then + inner.otherwise)
                )
                self._use(Role.LOOP_BOUND, node.break_if, *exits)
            case ir.Binary(op=">>"):
                self._use(Role.BITS, node.left)
            case ir.Binary(op="&") if scalar_type(node.type) != BOOL:
                self._use(Role.BITS, node.left, node.right)
            case ir.Convert() if scalar_type(node.type) in (I32, U32):
                self._note_floor(node.operand)
            case ir.Builtin():
                self._observe_builtin(node)

    def _observe_builtin(self, call: ir.Builtin) -> None:
        if call.name in _RESTRICTED:
            self._use(Role.RESTRICTED, call.arguments[0])
        elif call.name in ("floor", "ceil", "trunc", "round", "fract"):
            self._note_floor(call.arguments[0])
        elif call.name == "unpack2x16float":
            self._use(Role.HALVES, *call.arguments)
        elif call.name.startswith(_ON_BITS):
            self._use(Role.BITS, *call.arguments[: 2 if call.name.startswith("dot4") else 1])
        elif call.name == "bitcast" and scalar_type(call.type) in (F16, F32):
            role = Role.HALVES if scalar_type(call.type) == F16 else Role.FLOAT_BITS
            self._use(role, *call.arguments)


def _shifted_or_clamped(node: ir.Expression) -> tuple[ir.Expression, ...]:
    match node:
        case ir.Binary(op="+" | "-"):
            return node.left, node.right
        case ir.Builtin(name="min" | "max" | "clamp" | "abs"):
            return node.arguments
    return ()
