"""Finds what a kernel does with the contents of each buffer, which tells the values to try."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from grammar import ir
from grammar.constants.numbers import flatten
from grammar.types import BOOL, Pointer, Struct, scalar_type, scalar_types
from grammar.walk import children, closure
from lowering.verify.executor.flow import Carrier, Source
from lowering.verify.executor.run import Kernel

_COMPARISONS = {"<", "<=", ">", ">=", "==", "!="}
_CHOICES = {"max", "min", "clamp", "subgroupMax", "subgroupMin", "atomicMax", "atomicMin"}
_TESTS = _CHOICES | {"step", "sign"}
_MOVES = _CHOICES | {"abs", "atomicLoad", "workgroupUniformLoad", "subgroupAdd"}
_WITH_TAILS = {"exp", "exp2", "tanh", "sinh", "cosh"}
_WITH_RANGE = {"sqrt", "inverseSqrt", "log", "log2", "pow", "length", "distance", "normalize"}
_EXPONENT_MASKS = {0xFF, 0x7C00, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000, 0xFF000000}
MASK_SIZE = 1e4
"""A constant of this size is a mask, or the seed of a maximum or minimum."""
EXTREME_FACTOR = 1e10


@dataclass(slots=True)
class Landmarks:
    """What a kernel does with one source. `constants` meet it in comparisons and maxima."""

    constants: set[float] = field(default_factory=set)
    is_tested: bool = False  # as it is, or scaled
    is_ranked: bool = False  # compared with other data by an operator, as in an argmax
    is_score: bool = False  # in an exponent with something whose maximum is taken, as in a softmax
    is_gate: bool = False  # taken from 1, or multiplied by a mask's constant
    is_differenced: bool = False  # other data is subtracted from it, or it from other data
    may_be_nan: bool = False  # the bits of its exponent are tested
    may_be_zero: bool = False  # a test, a divisor or a root depends on it
    needs_range: bool = False  # a divisor, a root or an extreme factor depends on it
    has_tails: bool = False  # an exponential depends on it

    def adopt(self, later: Landmarks, is_unchanged: bool) -> None:
        """Take on what a later step does with a result: all of it, if that is this, or scaled."""
        names = ["may_be_zero", "needs_range", "has_tails"]
        if is_unchanged:
            self.constants = self.constants | later.constants
            names += ["is_tested", "is_ranked", "is_score", "is_differenced", "may_be_nan"]
        for name in names:
            setattr(self, name, getattr(self, name) or getattr(later, name))


Marks = defaultdict[Source, Landmarks]


def find_landmarks(kernel: Kernel) -> Marks:
    found: Marks = defaultdict(Landmarks)
    _mark_tests(kernel, found)
    for node in kernel.flow.nodes:
        if isinstance(node, ir.Builtin):
            _mark_call(kernel, node, found)
        elif isinstance(node, ir.Binary) and node.op in ("+", "-", "*", "/"):
            _mark_arithmetic(kernel, node, found)
    return found


def passed_on(kernel: Kernel, written: ir.Variable) -> Iterator[tuple[Source, bool]]:
    """The sources of what is stored in a buffer, and whether each arrives as it is, or scaled."""
    values = tuple(kernel.flow.assigned.get(written, ()))
    direct = _Origins(kernel, values).sources
    for source in set().union(*map(kernel.flow.sources, values)):
        yield source, source in direct


def _mark_tests(kernel: Kernel, found: Marks) -> None:
    rivals: set[Source] = set()
    exponents: list[set[Source]] = []
    for node in kernel.flow.nodes:
        if isinstance(node, ir.Builtin) and node.name in ("exp", "exp2"):
            exponents.append(_Origins(kernel, node.arguments).sources)
        operands = _tested(node)
        with_data = [each for each in operands if kernel.flow.sources(each)]
        if not with_data:
            continue
        tested = set().union(*map(kernel.flow.sources, with_data))
        origins = _Origins(kernel, operands)
        if isinstance(node, ir.Switch):
            origins.constants.update(value for case in node.cases for value in case.values)
        if len(with_data) > 1:
            rivals |= origins.sources
        for source in tested:
            found[source].may_be_zero = True
        for source in origins.as_bits if origins.constants & _EXPONENT_MASKS else ():
            found[source].may_be_nan = True
        for source in origins.sources:
            found[source].is_tested = True
            found[source].constants |= origins.constants
            found[source].is_ranked |= isinstance(node, ir.Binary) and len(with_data) > 1
    # A mask may be added to a score after the maximum was taken.
    for sources in exponents:
        for source in sources if sources & rivals else ():
            found[source].is_score = found[source].is_tested = True


def _mark_call(kernel: Kernel, call: ir.Builtin, found: Marks) -> None:
    if call.name in _WITH_TAILS | _WITH_RANGE:
        for source in kernel.flow.sources(call):
            found[source].has_tails |= call.name in _WITH_TAILS
            found[source].needs_range |= call.name in _WITH_RANGE
            found[source].may_be_zero |= call.name in _WITH_RANGE
    if call.name == "distance":
        _mark_difference(kernel, call.arguments, found)
    if call.name == "mix":
        for source in _Origins(kernel, call.arguments[2:]).sources:
            found[source].is_gate = True


def _mark_difference(kernel: Kernel, sides: tuple[ir.Expression, ...], found: Marks) -> None:
    for source in _Origins(kernel, sides).sources:
        found[source].is_differenced = True


def _mark_arithmetic(kernel: Kernel, node: ir.Binary, found: Marks) -> None:
    if not scalar_type(node.type).is_float:
        return
    left, right = kernel.flow.sources(node.left), kernel.flow.sources(node.right)
    if node.op == "/":
        for source in left | right if right else ():
            found[source].needs_range = True
            found[source].may_be_zero |= source in right
    if node.op == "-" and left and right:
        _mark_difference(kernel, (node.left, node.right), found)
    if bool(left) == bool(right) or node.op == "+":
        return
    data, fixed = (node.left, node.right) if left else (node.right, node.left)
    sizes = {abs(value) for value in _Origins(kernel, (fixed,)).constants} - {0}
    if node.op != "-" and any(not 1 / EXTREME_FACTOR < size < EXTREME_FACTOR for size in sizes):
        for source in left | right:
            found[source].needs_range = True
    if sizes == {1} if node.op == "-" else node.op == "*" and max(sizes, default=0) >= MASK_SIZE:
        for source in _Origins(kernel, (data,)).sources:
            found[source].is_gate = True


def _tested(node: object) -> tuple[ir.Expression, ...]:
    match node:
        case ir.Binary() if node.op in _COMPARISONS:
            return node.left, node.right
        case ir.Builtin() if node.name in _TESTS:
            return node.arguments
        case ir.Convert() if scalar_type(node.type) == BOOL:
            return (node.operand,)
        case ir.Switch():
            return (node.selector,)
    return ()


class _Origins:
    """The sources and constants that `expressions` may be, or be a sum of.

    `as_bits` are the floats whose bits they may be made of.
    A product of two data, or a function such as `exp`, hides the values that went into it.
    """

    def __init__(self, kernel: Kernel, expressions: tuple[ir.Expression, ...]) -> None:
        self._flow, self._parameters = kernel.flow, kernel.step.parameters
        self.sources: set[Source] = set()
        self.as_bits: set[Source] = set()
        self.constants: set[float] = set()
        roots: list[ir.Expression | Carrier] = [*expressions]
        closure(roots, self._behind)

    def _behind(self, node: ir.Expression | Carrier) -> Iterator[ir.Expression | Carrier]:
        match node:
            case tuple():
                self.sources.add(node)
            case ir.Symbol() | ir.Variable() | ir.Function():
                yield from self._flow.assigned.get(node, ())
            case ir.Literal() if BOOL not in scalar_types(node.type):
                self.constants.update(flatten(node.value))
            case ir.Expression(type=Pointer()) | ir.Use() | ir.Call():
                self.constants.update(self._parameter_values(node))
                yield from self._flow.carriers(node)
            case ir.Index():
                yield node.base
            case ir.Binary(op="*"):
                factors = [each for each in (node.left, node.right) if self._flow.sources(each)]
                yield from factors if len(factors) == 1 else ()
            case ir.Binary(op="/"):
                yield from () if self._flow.sources(node.right) else (node.left,)
            case ir.Builtin(name="select"):
                yield from node.arguments[:2]
            case ir.Builtin(name="bitcast"):
                self.as_bits |= {each for each in self._flow.sources(node) if each[1].is_float}
            case ir.Builtin():
                is_move = node.name in _MOVES or node.name.startswith("subgroupShuffle")
                yield from node.arguments if is_move else ()
            case ir.Expression():
                yield from (each for each in children(node) if isinstance(each, ir.Expression))

    def _parameter_values(self, pointer: ir.Expression) -> Iterator[float]:
        """Of a uniform or a field of one, such as a padding index."""
        offset = 0
        while isinstance(pointer, ir.Field) and isinstance(pointer.base.type, Pointer):
            assert isinstance(pointer.base.type.target, Struct)
            offset += pointer.base.type.target.members[pointer.index].offset
            pointer = pointer.base
        variable = pointer.variable if isinstance(pointer, ir.Address) else None
        for each in self._parameters:
            if each.variable is variable and each.offsets == (offset,):
                yield from each.values or ()
