"""Element-wise products and quotients, regrouped as a normalization is usually written."""

from __future__ import annotations

from lowering.fuse.queries import is_plain_float, is_same_float
from lowering.fuse.rules.affine import affine_of, is_mild
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule


@rule("MUL")
def reuse_a_product(graph: Editor, op: Op) -> Tensor | None:
    """(a * b) * c == (a * c) * b, which saves an op if a * c is needed anyway."""
    if not is_plain_float(op) or len(set(op.operands)) == 1:
        return None
    for product, c in (op.operands, op.operands[::-1]):
        inner = private_product(graph, product)
        for a, b in (inner.operands, inner.operands[::-1]) if inner else ():
            known = (other for other in _products_of(graph, a) if set(other.operands) == {a, c})
            shared = next(known, None)
            if not shared or shared is inner or graph.feeds_a_jump(op.output):
                continue
            if keeps_its_range(graph, a, b, c):
                return graph.op("MUL", shared.output, b)
    return None


@rule("MUL", "DIV")
def square_the_scaled(graph: Editor, op: Op) -> Tensor | None:
    """(x * x) * s² == (x * s)², which saves an op if x * s is needed anyway, as a mean is."""
    step = affine_of(op)
    square = private_product(graph, step.x) if step and step.scale.size == 1 else None
    if not step or not square or len(set(square.operands)) > 1:
        return None
    for reader in graph.readers(square.operands[0]):
        other = affine_of(reader)
        if not other or other.shifts or other.scale.size != 1:
            continue
        is_root = is_same_float(other.scale.item() ** 2, step.scale.item())
        if is_root and not graph.feeds_a_jump(op.output):
            return graph.op("MUL", reader.output, reader.output)
    return None


def keeps_its_range(graph: Editor, *factors: Tensor) -> bool:
    """Whether a product of two of three factors overflows or vanishes only where another would."""
    return graph.promises.finite or any(x.data is not None and is_mild(x.data) for x in factors)


def private_product(graph: Editor, tensor: Tensor) -> Op | None:
    op = graph.made_by(tensor, "MUL")
    return op if op and is_plain_float(op) and graph.is_private(tensor) else None


def _products_of(graph: Editor, tensor: Tensor) -> list[Op]:
    """None for a constant, which half the graph may read."""
    readers = graph.readers(tensor) if tensor.data is None else []
    return [op for op in readers if op.kind == "MUL" and is_plain_float(op)]


RULES = (reuse_a_product, square_the_scaled)
