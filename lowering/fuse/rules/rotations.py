"""Two halves that each mix both halves of a tensor, as a rotary embedding's do, computed whole.

    concat(a*c - b*s, a*s + b*c)  ==  concat(a, b) * concat(c, c) + concat(b, a) * concat(-s, s)

The joined coefficients are the same for queries and keys and in every layer, so they are made once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lowering.fuse.queries import float_source
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.rewriting.editor import Editor, rule


class _Term(NamedTuple):
    """`half * coefficient`, where `half` is what `piece` cuts from a tensor, in any shape."""

    piece: Op
    half: Tensor
    coefficient: Tensor
    is_subtracted: bool


@rule("CONCATENATION")
def rotate_whole(graph: Editor, op: Op) -> Tensor | None:
    if len(op.operands) != 2 or op.output.dtype != "float32":
        return None
    first, second = (_terms(graph, part) for part in op.operands)
    if not first or not second or [t.piece for t in first] != [t.piece for t in second]:
        return None
    low, high = first
    terms, shape = (*first, *second), low.half.shape
    if any((t.half.shape, t.coefficient.shape) != (shape, low.coefficient.shape) for t in terms):
        return None
    inner = math.prod(op.operands[0].shape[op.options["axis"] :])
    axis = next((n for n in range(len(shape) + 1) if math.prod(shape[n:]) == inner), None)
    own = (1,) * (len(shape) - low.coefficient.rank) + low.coefficient.shape
    if axis is None or own[axis:] != shape[axis:]:
        return None
    # The axis before the halves merges with them, if the coefficients vary along it too.
    outer = axis - 1 if axis and own[axis - 1] == shape[axis - 1] else axis

    def joined(parts: tuple[Tensor, Tensor], like: Shape) -> Tensor:
        columns = [graph.reshape(part, (part.size // inner, inner)) for part in parts]
        whole = graph.op("CONCATENATION", *columns, axis=1)
        return graph.reshape(whole, (*like[:outer], 2 * math.prod(like[outer:])))

    def product(one: _Term, other: _Term) -> Tensor:
        signed = (_signed(graph, one), _signed(graph, other))
        return graph.op("MUL", joined((one.half, other.half), shape), joined(signed, own))

    total = graph.op("ADD", product(low, second[1]), product(high, second[0]))
    return graph.reshape(total, op.output.shape)


def _signed(graph: Editor, term: _Term) -> Tensor:
    return graph.op("NEG", term.coefficient) if term.is_subtracted else term.coefficient


def _terms(graph: Editor, part: Tensor) -> list[_Term]:
    """The two terms of `part`, in the order of their halves in one tensor, or none."""
    if not (total := float_source(graph, part, "ADD", "SUB", private=True)):
        return []
    terms = []
    for position, operand in enumerate(total.operands):
        product = float_source(graph, operand, "MUL", private=True)
        for half, coefficient in (product.operands, product.operands[::-1]) if product else ():
            piece = graph.made_by(graph.before_reshapes(half), "SLICE")
            if piece and half.size == operand.size == part.size and half.rank >= coefficient.rank:
                terms.append(_Term(piece, half, coefficient, position > 0 and total.kind == "SUB"))
                break
    if len(terms) != 2 or terms[0].piece is terms[1].piece:
        return []
    sources = {graph.before_reshapes(term.piece.operands[0]) for term in terms}
    return sorted(terms, key=lambda term: term.piece.integers(1)) if len(sources) == 1 else []


RULES = (rotate_whole,)
