"""Expressions: names resolved, loads and conversions made explicit, constants folded."""

from __future__ import annotations

from grammar import ir
from grammar.check import builtins, constructors, operators
from grammar.check.buffer_views import VIEW_FUNCTIONS, call_view_function
from grammar.check.conversions import coerce, concretize, type_of
from grammar.check.literals import literal
from grammar.check.properties import enforce_value_limit, is_constructible
from grammar.check.scope import LEVEL, Scope, suggest
from grammar.check.subgroup_matrices import MATRIX_FUNCTIONS
from grammar.check.textures import TEXTURE_FUNCTIONS, call_texture_function
from grammar.check.type_names import SHAPES, TYPE_NAMES, expect_template, resolve_type, type_or_word
from grammar.constants.fold import ConstantError, fold, is_foldable, short_circuits
from grammar.constants.numbers import INTEGERS
from grammar.diagnostics import InvalidSource, Span
from grammar.frozen import frozen
from grammar.source import syntax
from grammar.types import (
    F16,
    I32,
    Array,
    Atomic,
    Handle,
    Matrix,
    Pointer,
    Struct,
    SubgroupMatrix,
    Type,
    Vector,
    is_byte_buffer,
)
from grammar.walk import walk


@frozen
class Reference:
    """A place in memory. It is loaded wherever a value is wanted."""

    pointer: ir.Expression
    type: Pointer


@frozen
class SwizzleView:
    """Two to four `lanes` of a vector in memory. They too are loaded only when needed."""

    vector: Reference
    lanes: tuple[int, ...]
    span: Span

    def lane(self, index: ir.Expression, span: Span) -> Reference:
        table = ir.Literal(Vector(I32, len(self.lanes)), span, self.lanes)
        lane = _element(self.vector.pointer, load(_element(table, index, span)), span)
        assert isinstance(lane, Reference)
        return lane


Operand = ir.Expression | Reference | SwizzleView
_CALLABLE = TYPE_NAMES.union(
    builtins.BUILTIN_FUNCTIONS, TEXTURE_FUNCTIONS, VIEW_FUNCTIONS, MATRIX_FUNCTIONS
)


class Expressions:
    """Checks expressions in one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def type(self, node: syntax.Node) -> Type:
        return resolve_type(node, self)

    def value(self, node: syntax.Node, depth: int = LEVEL) -> ir.Expression:
        return load(self.operand(node, depth))

    def declared(self, node: syntax.Value) -> tuple[Type, ir.Expression | None]:
        """The type and the initial value of a declaration. Only a `const` stays abstract."""
        type_ = self.type(node.type) if node.type else None
        value = self.value(node.initializer) if node.initializer else None
        if type_ is not None:
            return type_, value and coerce(value, type_, f"the value of `{node.name}`")
        if value is None:
            raise InvalidSource(f"`{node.name}` needs a type or a value", node.span)
        value = value if node.keyword == "const" else concretize(value)
        return type_of(value), value

    def constant(self, node: syntax.Node, role: str) -> ir.Literal:
        return require_constant(self.value(node), role)

    def override_expression(self, node: syntax.Node, role: str) -> ir.Expression:
        return require_override_expression(self.value(node), role)

    def operand(self, node: syntax.Node, depth: int = LEVEL) -> Operand:
        with self.scope.depth.descend(node.span, depth):
            match node:
                case syntax.Name():
                    return self._name(node)
                case syntax.Literal():
                    value = literal(node)
                    if value.type == F16:
                        self.scope.require_f16(node.span)
                    return value
                case syntax.Binary():
                    return self._binary(node)
                case syntax.Access():
                    return self._access(node)
                case syntax.Index():
                    return self._index(node)
                case syntax.Unary():
                    return self._unary(node)
            assert isinstance(node, syntax.Call)
            return self.call(node)

    def call(self, node: syntax.Call) -> ir.Expression:
        callee, span = node.callee, node.span
        meaning = self.scope.lookup(callee)
        if meaning is None and callee.name not in _CALLABLE:
            raise self.scope.unknown(callee, "function", _CALLABLE)
        arguments = [self.value(argument) for argument in node.arguments]
        if isinstance(meaning, ir.Function):
            expect_template(callee, 0, 0)
            return _call_function(meaning, arguments, span)
        if meaning is None:
            if callee.name not in TYPE_NAMES:
                return self._builtin(callee, arguments, span)
            if callee.name in SHAPES and not callee.template:
                return constructors.construct_inferred(SHAPES[callee.name], arguments, span)
            if callee.name == "array" and not callee.template:
                return constructors.construct_inferred_array(arguments, span)
        elif not isinstance(meaning, Type):
            raise InvalidSource(f"`{callee.name}` is a value here, so it cannot be called", span)
        type_ = self.type(callee)
        if isinstance(type_, SubgroupMatrix) and arguments:
            from grammar.expand.subgroup_matrices import construct_matrix

            return construct_matrix(type_, arguments, span)
        return constructors.construct(type_, arguments, span)

    def _builtin(
        self, callee: syntax.Name, arguments: list[ir.Expression], span: Span
    ) -> ir.Expression:
        name = callee.name
        if name in MATRIX_FUNCTIONS:
            from grammar.expand.subgroup_matrices import call_matrix_function

            template = [type_or_word(node, self) for node in callee.template]
            return call_matrix_function(name, template, arguments, span)
        count = int(name in ("bitcast", "bufferView", "bufferArrayView"))
        expect_template(callee, count, count)
        target = self.type(callee.template[0]) if count else None
        if name in VIEW_FUNCTIONS:
            return call_view_function(name, target, arguments, span)
        if name in TEXTURE_FUNCTIONS:
            return call_texture_function(name, arguments, span)
        if target is not None:
            return builtins.bitcast(target, arguments, span)
        return builtins.call_builtin(name, arguments, span)

    def _name(self, node: syntax.Name) -> Operand:
        meaning, span = self.scope.lookup(node), node.span
        if meaning is None and node.name not in TYPE_NAMES:
            raise self.scope.unknown(node, "name")
        if meaning is None or isinstance(meaning, Type | ir.Function):
            raise InvalidSource(f"`{node.name}` is not a value", span, help="call it with `(...)`")
        expect_template(node, 0, 0)
        match meaning:
            case ir.Variable():
                pointer = Pointer(meaning.space, meaning.type, meaning.writable)
                address = ir.Address(pointer, span, meaning)
                if isinstance(meaning.type, Handle):
                    return ir.Load(meaning.type, span, address)
                return Reference(address, pointer)
            case ir.Symbol():
                return ir.Use(meaning.type, span, meaning)
            case ir.OverrideUse():
                return ir.OverrideUse(meaning.type, span, meaning.override)
        return ir.Literal(meaning.type, span, meaning.value)

    def _binary(self, node: syntax.Binary) -> ir.Expression:
        left = self.value(node.left, depth=1)
        try:
            right = self.value(node.right)
        except ConstantError:
            if short_circuits(node.op, left):
                return left
            raise
        return operators.binary(node.op, left, right, node.span)

    def _unary(self, node: syntax.Unary) -> Operand:
        operand = self.operand(node.operand)
        if node.op == "&":
            if not isinstance(operand, Reference):
                raise InvalidSource("`&` needs a variable, or a part of one", node.span)
            pointer = operand.pointer
            if isinstance(pointer, ir.Index) and isinstance(_target(pointer.base), Vector):
                raise InvalidSource("a component of a vector has no address", node.span)
            return pointer
        value = load(operand)
        if node.op != "*":
            return operators.unary(node.op, value, node.span)
        if not isinstance(value.type, Pointer):
            raise InvalidSource(f"type mismatch: `*` needs a pointer, not {value.type}", node.span)
        return Reference(value, value.type)

    def _base(self, node: syntax.Node) -> ir.Expression | SwizzleView:
        """What is indexed or accessed: a value, or a pointer, which stands for its reference."""
        base = self.operand(node)
        if isinstance(base, Reference):
            return base.pointer
        return base if isinstance(base, SwizzleView) else load(base)

    def _index(self, node: syntax.Index) -> Operand:
        base, index = self._base(node.base), concretize(self.value(node.index))
        if index.type not in INTEGERS:
            raise InvalidSource(
                f"type mismatch: an index must be i32 or u32, but is {index.type}", index.span
            )
        if isinstance(base, SwizzleView):
            return base.lane(index, node.span)
        return _element(base, index, node.span)

    def _access(self, node: syntax.Access) -> Operand:
        base, span = self._base(node.base), node.span
        view = base if isinstance(base, SwizzleView) else None
        base = load(base)
        type_ = _target(base)
        names = [member.name for member in type_.members] if isinstance(type_, Struct) else []
        if isinstance(type_, Struct) and node.name in names:
            index = names.index(node.name)
            return _part(ir.Field(_within(base, type_.members[index].type), span, base, index))
        lanes = _lanes(node.name, type_.count) if isinstance(type_, Vector) else ()
        if not isinstance(type_, Vector) or not lanes:
            raise InvalidSource(
                f"{type_} has no member `{node.name}`", span, help=suggest(node.name, names)
            )
        if view:
            base, lanes = view.vector.pointer, tuple(view.lanes[lane] for lane in lanes)
        if len(lanes) == 1:
            return _element(base, ir.Literal(I32, span, lanes[0]), span)
        if isinstance(base.type, Pointer):
            return SwizzleView(Reference(base, base.type), lanes, span)
        return fold(ir.Swizzle(Vector(type_.element, len(lanes)), span, base, lanes))


def load(operand: Operand) -> ir.Expression:
    if isinstance(operand, SwizzleView):
        vector, lanes = load(operand.vector), operand.lanes
        assert isinstance(vector.type, Vector)
        return ir.Swizzle(Vector(vector.type.element, len(lanes)), operand.span, vector, lanes)
    if not isinstance(operand, Reference):
        type_of(operand)
        return operand
    target, span = operand.type.target, operand.pointer.span
    if isinstance(target, Atomic):  # wgpu allows it
        return builtins.call_builtin("atomicLoad", [operand.pointer], span)
    if not is_constructible(target):
        raise InvalidSource(f"{target} cannot be read whole", span, help="index it, or take `&`")
    if isinstance(target, Array | Struct):
        enforce_value_limit(target, span)
    return ir.Load(target, span, operand.pointer)


def require_constant(value: ir.Expression, role: str) -> ir.Literal:
    if not isinstance(value, ir.Literal):
        raise InvalidSource(
            f"{role} must be a const-expression",
            value.span,
            help="it can use literals, `const` values and built-in functions",
        )
    return value


def require_override_expression(value: ir.Expression, role: str) -> ir.Expression:
    for node in walk(value):
        if not isinstance(node, ir.Literal | ir.OverrideUse) and not is_foldable(node):
            raise InvalidSource(
                f"{role} must be known before the kernel runs",
                node.span,
                help="it can use literals, `const` and `override` values and built-in functions",
            )
    return value


def _target(base: ir.Expression) -> Type:
    return base.type.target if isinstance(base.type, Pointer) else type_of(base)


def _within(base: ir.Expression, part: Type) -> Type:
    """The type of a part of `base`: of a pointer, a pointer."""
    if isinstance(base.type, Pointer):
        return Pointer(base.type.space, part, base.type.writable)
    return part


def _part(node: ir.Expression) -> Operand:
    return Reference(node, node.type) if isinstance(node.type, Pointer) else fold(node)


def _element(base: ir.Expression, index: ir.Expression, span: Span) -> Operand:
    if not isinstance(index, ir.Literal):
        base = concretize(base)
    type_ = _target(base)
    if not isinstance(type_, Vector | Matrix | Array) or is_byte_buffer(type_):
        raise InvalidSource(f"type mismatch: {type_} cannot be indexed", span)
    known = index.value if isinstance(index, ir.Literal) else None
    if isinstance(known, int) and (known < 0 or known >= (type_.count or known + 1)):
        raise ConstantError(f"index {known} is out of bounds for {type_}", span)
    return _part(ir.Index(_within(base, type_.element), span, base, index))


def _lanes(swizzle: str, count: int) -> tuple[int, ...]:
    for letters in ("xyzw"[:count], "rgba"[:count]):
        if len(swizzle) <= 4 and all(letter in letters for letter in swizzle):
            return tuple(map(letters.index, swizzle))
    return ()


def _call_function(function: ir.Function, arguments: list[ir.Expression], span: Span) -> ir.Call:
    if len(arguments) != len(function.parameters):
        raise InvalidSource(
            f"`{function.name}` takes {len(function.parameters)} argument(s), not {len(arguments)}",
            span,
            labels=[(function.span, "declared here")],
        )
    converted = tuple(
        coerce(value, parameter.type, f"the argument `{parameter.name}`")
        for value, parameter in zip(arguments, function.parameters, strict=True)
    )
    return ir.Call(function.result, span, function, converted)
