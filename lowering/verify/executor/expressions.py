"""Compiles expressions to closures, each of which gives its value on every lane."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from grammar import ir
from grammar.constants.numbers import flatten
from grammar.diagnostics import BadInput, Span, Unsupported
from grammar.types import (
    U32,
    Array,
    Matrix,
    Pointer,
    Scalar,
    Type,
    Vector,
    scalar_type,
    scalars_of,
    stride_of,
)
from grammar.walk import walk
from lowering.verify.executor import atomics, bits, numeric, subgroups
from lowering.verify.executor.arithmetic import Real
from lowering.verify.executor.flow import Flow
from lowering.verify.executor.machine import Machine
from lowering.verify.executor.memory import Memory
from lowering.verify.executor.places import Local, Place, halved, loader, planes_of, storer
from lowering.verify.executor.races import Site
from lowering.verify.executor.values import (
    NOBODY,
    Code,
    Leaf,
    Operation,
    Tainted,
    Value,
    causes_of,
    is_leaf,
    leaf_count,
    merged_causes,
    plain,
    strict,
    taint,
)

_UNARY: dict[str, Operation] = {"-": operator.neg, "!": operator.invert, "~": operator.invert}


class UnknownSize(BadInput):
    """`arrayLength` was asked of a buffer whose size nobody gave."""


class Program:
    """What all the functions of one run share. `racy` variables have their accesses logged."""

    def __init__(
        self,
        machine: Machine,
        flow: Flow,
        variables: Mapping[ir.Variable, Local | Memory],
        racy: frozenset[ir.Variable],
    ) -> None:
        self.machine, self.flow, self.variables = machine, flow, variables
        self.racy = racy
        self.routines: dict[ir.Function, Any] = {}


class Expressions(ABC):
    """The scope of one function. WGSL has no recursion, so each name needs just one slot."""

    def __init__(self, program: Program, pointers: Mapping[ir.Symbol, Place]) -> None:
        self.program, self.machine = program, program.machine
        self.precision = program.machine.precision
        self.pointers = dict(pointers)
        self.slots: dict[ir.Symbol, list[Value]] = {}
        self.variables = dict(program.variables)

    @abstractmethod
    def call(self, node: ir.Call) -> Code: ...

    def value(self, node: ir.Expression) -> Code:
        match node:
            case ir.Literal():
                constant = self._constant(node)
                return lambda: constant
            case ir.Use():
                slot = self.slots[node.symbol]
                return lambda: slot[0]
            case ir.Load():
                return self._load(self.place(node.pointer), node.span)
            case ir.Index() | ir.Field():
                return self._part(node)
            case ir.Swizzle():
                base, pick = self.value(node.base), operator.itemgetter(*node.lanes)
                return lambda: list(pick(base()))
            case ir.Unary():
                return self._mapped(_UNARY[node.op], node, [node.operand])
            case ir.Binary():
                return self._binary(node)
            case ir.Construct():
                return self._construct(node)
            case ir.Convert():
                source, target = scalar_type(node.operand.type), scalar_type(node.type)
                return self._mapped(self.precision.conversion(source, target), node, [node.operand])
            case ir.Builtin():
                return self._builtin(node)
            case ir.Call():
                return self.call(node)
        raise Unsupported("the executor cannot run this expression", node.span)

    def leaves(self, node: ir.Expression) -> Callable[[], list[Leaf]]:
        code = self.value(node)
        return (lambda: [code()]) if is_leaf(node.type) else code

    def zeros(self, type_: Type) -> list[Leaf]:
        return [self.precision.constant(0, scalar) for _, scalar in scalars_of(type_)]

    def place(self, node: ir.Expression) -> Place:
        match node:
            case ir.Address(variable=variable):
                return Place(self.variables[variable], variable.name, variable.type)
            case ir.Use():
                return self.pointers[node.symbol]
            case ir.Index() | ir.Field():
                return self._inside(self.place(node.base), node)
        raise Unsupported("the executor cannot follow this pointer", node.span)

    def site(self, place: Place, span: Span, writes: bool, commutes: bool = False) -> Site | None:
        if isinstance(place.root, Memory) and place.root.variable in self.program.racy:
            return Site(span, writes, place.steered, commutes)
        return None

    def store(self, pointer: ir.Expression, value: ir.Expression, span: Span) -> Code:
        place = self.place(pointer)
        return storer(self.machine, place, self.site(place, span, True), self.value(value))

    def _inside(self, place: Place, node: ir.Index | ir.Field) -> Place:
        if isinstance(node, ir.Field):
            return place.member(node.index)
        if isinstance(node.index, ir.Literal) and isinstance(node.index.value, int):
            return place.element(self.machine, node.index.value, node.span, False)
        steered = bool(self.program.flow.sources(node.index))
        return place.element(self.machine, self.value(node.index), node.span, steered)

    def _constant(self, node: ir.Literal) -> Value:
        assert node.type is not None
        pairs = zip(flatten(node.value), scalars_of(node.type), strict=True)
        leaves = [self.precision.constant(number, scalar) for number, (_, scalar) in pairs]
        return leaves[0] if is_leaf(node.type) else leaves

    def _load(self, place: Place, span: Span) -> Code:
        load, root = loader(self.machine, place, self.site(place, span, False)), place.root
        if isinstance(root, Local) or place.terms or root.variable in self.program.flow.written:
            return load
        constant = load()
        return lambda: constant

    def _part(self, node: ir.Index | ir.Field) -> Code:
        """An element or member of a value, which is held like a variable while it is indexed."""
        steps: list[ir.Index | ir.Field] = []
        base: ir.Expression = node
        while isinstance(base, ir.Index | ir.Field):
            steps.append(base)
            base = base.base
        assert base.type is not None
        whole, held = self.value(base), Local()
        name = base.symbol.name if isinstance(base, ir.Use) else str(base.type)
        place = Place(held, name, base.type)
        for step in reversed(steps):
            place = self._inside(place, step)
        start, end = place.offset, place.offset + leaf_count(place.type)
        if not place.terms:
            return (lambda: whole()[start]) if is_leaf(node.type) else (lambda: whole()[start:end])
        load = loader(self.machine, place, None)
        if isinstance(base, ir.Literal):
            held.leaves[:] = whole()
            return load

        def part() -> Value:
            held.leaves[:] = whole()
            return load()

        return part

    def _construct(self, node: ir.Construct) -> Code:
        assert node.type is not None
        if is_leaf(node.type):
            return self.value(node.parts[0])
        if all(is_leaf(part.type) for part in node.parts):
            scalars, count = [self.value(part) for part in node.parts], leaf_count(node.type)
            if len(scalars) == 1:
                return lambda: [scalars[0]()] * count
            return lambda: [scalar() for scalar in scalars]
        parts = [self.leaves(part) for part in node.parts]
        return lambda: [leaf for part in parts for leaf in part()]

    def _mapped(
        self, function: Operation, node: ir.Expression, operands: Sequence[ir.Expression]
    ) -> Code:
        """`function` of each component. A scalar operand serves every component."""
        codes = [self.value(operand) for operand in operands]
        if not is_leaf(node.type):
            spread = [
                _repeated(code) if is_leaf(operand.type) else code
                for code, operand in zip(codes, operands, strict=True)
            ]
            return lambda: list(map(function, *[code() for code in spread]))
        match codes:
            case [only]:
                return lambda: function(only())
            case [left, right]:
                return lambda: function(left(), right())
        return lambda: function(*[code() for code in codes])

    def _binary(self, node: ir.Binary) -> Code:
        left, right = node.left.type, node.right.type
        if node.op in ("&&", "||"):
            return self._short_circuit(node)
        scalar = scalar_type(left)
        is_product = node.op == "*" and not is_leaf(left) and not is_leaf(right)
        if is_product and (isinstance(left, Matrix) or isinstance(right, Matrix)):
            assert isinstance(left, Matrix | Vector)
            product, depth = Real(self.precision, scalar).product, left.count
            first, second = self.value(node.left), self.value(node.right)
            return lambda: product(first(), second(), depth)
        function = self._operator(node, scalar)
        if is_leaf(node.type) and not scalar.is_float:
            return _remembering(function, self.value(node.left), self.value(node.right))
        return self._mapped(function, node, [node.left, node.right])

    def _operator(self, node: ir.Binary, scalar: Scalar) -> Operation:
        flow, machine, precision = self.program.flow, self.machine, self.precision
        is_sum = scalar.is_float and node.op in ("+", "-")
        if node in flow.floored:
            function = precision.floored_quotient()
        elif is_sum and precision.on_hard_data and flow.continues_sum(node):
            function = precision.accumulation(node.op, scalar)
        else:
            function = precision.operator(node.op, scalar)
        probe = machine.probe
        if probe is None or not (is_sum or node in flow.floored):
            return function
        sides = [
            any(name in probe.drawn for name, _ in flow.sources(each))
            for each in (node.left, node.right)
        ]
        if sides[0] == sides[1] or (sides[1] and not is_sum):
            return function

        def noted(left: Leaf, right: Leaf) -> Leaf:
            probe.note(node, machine.mask, *((left, right) if sides[0] else (right, left)))
            return function(left, right)

        return noted

    def _short_circuit(self, node: ir.Binary) -> Code:
        machine, is_and = self.machine, node.op == "&&"
        left, right = self.value(node.left), self.value(node.right)
        join, settled = (operator.and_, np.False_) if is_and else (operator.or_, np.True_)
        guarded = any(
            isinstance(each, ir.Call | ir.Builtin | ir.Index) for each in walk(node.right)
        )

        def evaluate() -> Leaf:
            first = left()
            if first is settled:
                return first
            if not guarded:
                return join(first, right())
            mask = machine.mask
            machine.mask = machine.split(plain(first))[0 if is_and else 1]
            result = first if machine.mask is NOBODY else join(first, right())
            machine.mask = mask
            return result

        return evaluate

    def _builtin(self, node: ir.Builtin) -> Code:
        name, arguments = node.name, node.arguments
        if name.endswith("Barrier"):
            return self._barrier(name, node.span)
        if arguments and isinstance(arguments[0].type, Pointer):
            return self._on_pointer(node)
        if name == "subgroupBallot":
            vote = self.value(arguments[0])
            return lambda: subgroups.ballot(self.machine, vote())
        if subgroups.is_collective(name):
            collective = subgroups.componentwise(self.machine, name, node.span)
            if name.endswith(("Add", "Mul")):
                collective = self.precision.rounded(collective, scalar_type(node.type))
            return self._mapped(collective, node, arguments)
        if name in bits.COMPONENTWISE:
            return self._mapped(strict(bits.COMPONENTWISE[name]), node, arguments)
        if function := numeric.componentwise(name, self.precision, scalar_type(arguments[0].type)):
            return self._mapped(function, node, arguments)
        whole, parts = self._of_whole_values(node), [self.leaves(each) for each in arguments]
        if is_leaf(node.type):
            return lambda: whole(*[part() for part in parts])[0]
        return lambda: whole(*[part() for part in parts])

    def _of_whole_values(self, node: ir.Builtin) -> Callable[..., list[Leaf]]:
        first = node.arguments[0].type
        if function := numeric.of_whole_values(node.name, self.precision, scalar_type(first)):
            return function
        if node.name == "transpose" and isinstance(first, Matrix):
            rows = first.element.count
            return lambda matrix: [leaf for row in range(rows) for leaf in matrix[row::rows]]
        if node.name == "bitcast":
            cast = bits.bitcast(scalar_type(first), scalar_type(node.type), self.precision)
            if leaf_count(first or U32) == leaf_count(node.type or U32):
                each = _of_plain_leaves(cast)
                return lambda leaves: [each([leaf])[0] for leaf in leaves]
            return _of_plain_leaves(cast)
        if packing := bits.packing(node.name, self.precision):
            return _of_plain_leaves(packing)
        raise Unsupported(f"the executor does not know the built-in `{node.name}`", node.span)

    def _barrier(self, name: str, span: Span) -> Code:
        machine = self.machine
        shared = [
            memory
            for variable, memory in self.variables.items()
            if variable.space == "workgroup" and isinstance(memory, Memory)
        ]

        def barrier() -> None:
            if name != "subgroupBarrier":
                machine.require_uniform(span)
            machine.barriers += 1
            machine.storage_barriers += name == "storageBarrier"
            for memory in shared if name == "workgroupBarrier" else ():
                memory.settle()

        return barrier

    def _on_pointer(self, node: ir.Builtin) -> Code:
        if node.name == "atomicStore":
            return self.store(node.arguments[0], node.arguments[1], node.span)
        place = self.place(node.arguments[0])
        if node.name == "arrayLength":
            return _array_length(place, node.span)
        if node.name == "atomicLoad":
            return self._load(place, node.span)
        if node.name != "workgroupUniformLoad":
            return self.atomic(node, place, used=True)
        barrier = self._barrier("workgroupBarrier", node.span)
        load = loader(self.machine, place, None)

        def uniform_load() -> Value:
            barrier()
            return load()

        return uniform_load

    def atomic(self, node: ir.Builtin, place: Place, used: bool) -> Code:
        locate, ((plane, _, shift),) = place.locator(), planes_of(place)
        site = self.site(place, node.span, writes=True, commutes=True)
        operands = [self.value(argument) for argument in node.arguments[1:]]
        # The value that an update returns is a load, and depends on who else updates the cell.
        look = self.site(place, node.span, writes=False) if used else None

        def update() -> Value:
            fixed, spread = locate()
            address = fixed >> shift, halved(spread) if shift else spread
            values = [operand() for operand in operands]
            order = None if look is None else plane.read(look, *address)
            result = atomics.update(node.name, plane, site, address, values, used)
            return result if order is None else taint(result, causes_of(order))

        return update


def _repeated(code: Code) -> Code:
    return lambda: repeat(code())


def _remembering(function: Operation, left: Code, right: Code) -> Code:
    """Reuses its last result for the same operands, which hoists index sums out of loops."""
    last_left = last_right = result = None

    def evaluate() -> Leaf:
        nonlocal last_left, last_right, result
        a, b = left(), right()
        if a is not last_left or b is not last_right:
            last_left, last_right, result = a, b, function(a, b)
        return result

    return evaluate


def _of_plain_leaves(function: Callable[..., list[Any]]) -> Callable[..., list[Leaf]]:
    def apply(*values: list[Leaf]) -> list[Leaf]:
        if not any(type(leaf) is Tainted for value in values for leaf in value):
            return function(*values)
        causes = merged_causes(leaf for value in values for leaf in value)
        results = function(*[list(map(plain, value)) for value in values])
        return [taint(result, causes) for result in results]

    return apply


def _array_length(place: Place, span: Span) -> Code:
    memory = place.root
    assert isinstance(memory, Memory) and isinstance(place.type, Array)

    def length() -> Leaf:
        if not memory.sized:
            name = memory.variable.name
            raise UnknownSize(
                f"the size of `{name}` is needed here", span, help=f"give --shape {name}=..."
            )
        return count

    count = np.uint32(max(0, memory.size - place.offset * memory.unit) // stride_of(place.type))
    return length
