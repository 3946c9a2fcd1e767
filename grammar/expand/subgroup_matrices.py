"""The functions on subgroup matrices, as loops over arrays.

A GPU spreads one matrix over the invocations of a subgroup. Here each of them holds all of it and
does the same work. One of them stores it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from grammar import ir
from grammar.check.constructors import construct
from grammar.check.conversions import coerce, concretize, describe, try_coerce
from grammar.check.expressions import require_constant
from grammar.check.subgroup_matrices import matrix_type
from grammar.constants.numbers import scalar_of
from grammar.diagnostics import InvalidSource, Span, Unsupported
from grammar.expand.library import library_call
from grammar.types import (
    BOOL,
    I32,
    U32,
    Array,
    Pointer,
    Scalar,
    SubgroupMatrix,
    Type,
    Vector,
    size_of,
    stride_of,
)

Arguments = Sequence[ir.Expression]
Template = Sequence[Type | str]
"""Types, and words such as `row_major` or `u8`."""

_OPERATORS = {"ScalarAdd": "+", "ScalarSubtract": "-", "ScalarMultiply": "*"}
_BYTE_RANGES = {"u8": "0, 255", "i8": "-128, 127"}


def construct_matrix(matrix: SubgroupMatrix, arguments: Arguments, span: Span) -> ir.Expression:
    """Filled with one value."""
    if len(arguments) != 1:
        raise InvalidSource(f"{matrix} takes one value at most", span)
    value = coerce(arguments[0], matrix.scalar, "the value")
    text = _function("value: S", matrix, _clamped("value", matrix))
    return library_call(text, {"M": matrix, "S": matrix.scalar}, "run", [value], span)


def call_matrix_function(
    name: str, template: Template, arguments: Arguments, span: Span
) -> ir.Expression:
    operation = name.removeprefix("subgroupMatrix")
    if operation in _OPERATORS:
        call = None if template else _scale(_OPERATORS[operation], arguments, span)
    elif operation in ("Load", "Store"):
        call = _transfer(operation == "Load", template, arguments, span)
    else:
        call = _multiply(operation == "MultiplyAccumulate", template, arguments, span)
    if call is None:
        written = f"{name}<{', '.join(map(str, template))}>" if template else name
        raise InvalidSource(f"type mismatch: `{written}` cannot take {describe(arguments)}", span)
    return call


def _for_each(matrix: SubgroupMatrix, statements: str) -> str:
    return f"""for (var row = 0u; row < {matrix.rows}; row++) {{
        for (var column = 0u; column < {matrix.columns}; column++) {{ {statements} }} }}"""


def _function(parameters: str, matrix: SubgroupMatrix, value: str, before: str = "") -> str:
    """`run`, which returns an `M` of `value` at each `row` and `column`."""
    loops = _for_each(matrix, f"{before} result.cells[row][column] = {value};")
    return f"fn run({parameters}) -> M {{ var result: M; {loops} return result; }}"


def _clamped(value: str, matrix: SubgroupMatrix) -> str:
    limits = _BYTE_RANGES.get(matrix.component)
    return f"clamp({value}, {limits})" if limits else value


def _wrapped(value: str, matrix: SubgroupMatrix) -> str:
    return f"extractBits({value}, 0, 8)" if matrix.component in _BYTE_RANGES else value


def _scale(op: str, arguments: Arguments, span: Span) -> ir.Expression | None:
    matrix = arguments[0].type if len(arguments) == 2 else None
    if not isinstance(matrix, SubgroupMatrix):
        return None
    if (value := try_coerce(arguments[1], matrix.scalar)) is None:
        return None
    cell = _wrapped(f"given.cells[row][column] {op} {_clamped('value', matrix)}", matrix)
    text = _function("given: M, value: S", matrix, cell)
    return library_call(text, {"M": matrix, "S": matrix.scalar}, "run", [arguments[0], value], span)


def _multiply(
    accumulates: bool, template: Template, arguments: Arguments, span: Span
) -> ir.Expression | None:
    types = [one.type for one in arguments if isinstance(one.type, SubgroupMatrix)]
    roles = ["left", "right", "result"][: 2 + accumulates]
    if len(types) != len(arguments) or [one.role for one in types] != roles:
        return None
    left, right = types[:2]
    named = [*types[2:], *template]
    if not named or (left.columns, left.component) != (right.rows, right.component):
        return None
    component = named[0].component if isinstance(named[0], SubgroupMatrix) else str(named[0])
    result = matrix_type("result", component, right.columns, left.rows, span)
    if any(one != result and str(one) != component for one in named):
        return None
    if result.scalar.is_float != left.scalar.is_float:
        return None
    total = f"""var total = {"start.cells[row][column]" if accumulates else "S()"};
        for (var k = 0u; k < {left.columns}; k++) {{
            total += S(left.cells[row][k]) * S(right.cells[k][column]); }}"""
    parameters = "left: L, right: R" + ", start: M" * accumulates
    text = _function(parameters, result, _wrapped("total", result), before=total)
    return library_call(
        text, {"L": left, "R": right, "M": result, "S": result.scalar}, "run", arguments, span
    )


def _transfer(
    is_load: bool, template: Template, arguments: Arguments, span: Span
) -> ir.Expression | None:
    """The order of the cells is a template argument, or else a bool before the stride."""
    types, values = list(template), list(arguments)
    if types[-1:] in (["row_major"], ["col_major"]):
        by_columns, is_of_components = types.pop() == "col_major", False
    elif len(values) > 3 and values[-2].type == BOOL:
        by_columns = bool(require_constant(values.pop(-2), "the order of the cells").value)
        is_of_components = True
    else:
        return None
    if (len(types), len(values)) != ((1, 3) if is_load else (0, 4)):
        return None
    matrix, pointer = types[0] if is_load else values[2].type, values[0].type
    offset, stride = concretize(values[1]), concretize(values[-1])
    if not (
        isinstance(matrix, SubgroupMatrix)
        and isinstance(pointer, Pointer)
        and isinstance(array := pointer.target, Array)
        and isinstance(array.element, Scalar | Vector)
        and pointer.space in ("storage", "workgroup")
        and (is_load or pointer.writable)
        and {offset.type, stride.type} <= {I32, U32}
    ):
        return None
    cells = _Cells(matrix, array, span)
    major, minor = ("column", "row") if by_columns else ("row", "column")
    unit = 1 if is_of_components else cells.per_element
    place = f"let at = (offset + {major} * stride) * {unit} + {minor};"
    values[1], values[-1] = (construct(U32, [one], span) for one in (offset, stride))
    if is_load:
        text = _function("data: P, offset: u32, stride: u32", matrix, cells.load(), before=place)
    else:
        text = f"""fn run(data: P, offset: u32, given: M, stride: u32) {{
            if subgroupElect() {{ {_for_each(matrix, place + cells.store())} }} }}"""
    names: dict[str, Any] = {"P": pointer, "M": matrix, "S": matrix.scalar, "E": cells.scalar}
    return library_call(text, names, "run", values, span)


class _Cells:
    """The cell of a matrix that is number `at` in the array `data`, whose scalars are `E`."""

    def __init__(self, matrix: SubgroupMatrix, array: Array, span: Span) -> None:
        self._matrix, self._span = matrix, span
        self.scalar = scalar_of(array) or U32
        self._size = 1 if matrix.component in _BYTE_RANGES else size_of(matrix.scalar)
        self._per_scalar = size_of(self.scalar) // self._size
        self.per_element = stride_of(array) // self._size
        is_padded = size_of(array.element) != stride_of(array)
        if is_padded or self.scalar == BOOL or self._per_scalar != 1 and size_of(self.scalar) != 4:
            raise Unsupported(f"keeping a {matrix} in an {array} is not supported", span)
        self._place = f"data[at / {self.per_element}]"
        if isinstance(array.element, Vector):
            self._place += f"[at % {self.per_element} / {self._per_scalar}]"

    def load(self) -> str:
        if self._per_scalar == 2:
            return f"bitcast<vec2h>({self._place})[at % 2]"
        value = f"bitcast<S>({self._place})"
        return value if self._per_scalar == 1 else f"extractBits({value}, at % 4 * 8, 8)"

    def store(self) -> str:
        if self._per_scalar != 1:
            message = f"storing a {self._matrix} in words of {self.scalar} is not supported"
            raise Unsupported(message, self._span)
        return f"{self._place} = bitcast<E>(given.cells[row][column]);"
