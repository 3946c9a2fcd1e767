"""Finds the values at which a kernel treats the contents of a buffer differently."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from grammar import ir
from grammar.constants.numbers import flatten
from grammar.types import BOOL, Pointer, Struct, scalar_types
from grammar.walk import children, reachable
from lowering.verify.executor.flow import Carrier, Source
from lowering.verify.executor.run import Kernel
from lowering.verify.executor.values import scalar_type

_COMPARISONS = {"<", "<=", ">", ">=", "==", "!="}
_CHOICES = {"max", "min", "clamp", "subgroupMax", "subgroupMin", "atomicMax", "atomicMin"}
_TESTS = _CHOICES | {"step", "sign"}
_MOVES = _CHOICES | {"abs", "atomicLoad", "workgroupUniformLoad"}


@dataclass(slots=True)
class Landmarks:
    """What meets one source in comparisons, maxima and minima."""

    constants: set[float] = field(default_factory=set)
    is_ranked: bool = False  # compared with other data by an operator, as in an argmax
    is_score: bool = False  # in an exponent with something whose maximum is taken, as in a softmax


def find_landmarks(kernel: Kernel) -> dict[Source, Landmarks | None]:
    """For each source that a test depends on: None unless it arrives as it is, or scaled."""
    found: dict[Source, Landmarks] = defaultdict(Landmarks)
    tested: set[Source] = set()
    rivals: set[Source] = set()
    exponents: list[set[Source]] = []
    for node in reachable(kernel.step.entry.function):
        if isinstance(node, ir.Builtin) and node.name in ("exp", "exp2"):
            exponents.append(_Origins(kernel, node.arguments).sources)
        operands = _tested(node)
        with_data = [each for each in operands if kernel.flow.sources(each)]
        if not with_data:
            continue
        tested.update(*map(kernel.flow.sources, with_data))
        origins = _Origins(kernel, operands)
        if isinstance(node, ir.Switch):
            origins.constants.update(value for case in node.cases for value in case.values)
        if len(with_data) > 1:
            rivals |= origins.sources
        for source in origins.sources:
            found[source].constants |= origins.constants
            found[source].is_ranked |= isinstance(node, ir.Binary) and len(with_data) > 1
    # A mask may be added to a score after the maximum was taken.
    for sources in exponents:
        for source in sources if sources & rivals else ():
            found[source].is_score = True
    return dict.fromkeys(tested) | found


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

    A product of two data, or a function such as `exp`, hides the values that went into it.
    """

    def __init__(self, kernel: Kernel, expressions: tuple[ir.Expression, ...]) -> None:
        self._flow, self._parameters = kernel.flow, kernel.step.parameters
        self.sources: set[Source] = set()
        self.constants: set[float] = set()
        pending: list[ir.Expression | Carrier] = [*expressions]
        seen = set(pending)
        while pending:
            fresh = set(self._behind(pending.pop())) - seen
            seen |= fresh
            pending += fresh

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
