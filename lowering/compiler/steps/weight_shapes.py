"""Checks that a weight's axes are those by which the kernel indexes it.

Both are compared as pitches: the bits from one row, or one plane, to the next. A kernel that reads
`w[o * 64u + k]` has a pitch of 64 elements. So has an array of shape (10, 64) or (10, 8, 8), but
not one of (64, 10). Either side may join axes that the other keeps apart.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise, permutations

from grammar.diagnostics import BadInput
from lowering.formula.contexts import loads_in
from lowering.formula.core.arrays import Input
from lowering.formula.core.linear import linear
from lowering.formula.core.ranges import Facts
from lowering.formula.formulas import Formulas
from lowering.formula.indices.dimensions import dimensions
from lowering.graph.ir import Shape
from lowering.link.dataflow import Dataflow
from lowering.link.memory import Piece, Weight

Pitches = frozenset[int]
MOST_PERMUTED_AXES = 6


def check_weight_shape(
    flow: Dataflow, position: int, name: str, piece: Piece, read: Sequence[Pitches]
) -> None:
    """The variable `name` of a dispatch is bound to `piece`, and is `read` with these pitches."""
    assert isinstance(piece.source, Weight)
    node, pipeline, weight = flow.nodes[position], flow.pipeline, piece.source.buffer
    stored, whole = flow.drafts.weight_shapes[weight], flow.used_weights[weight].size
    shape = len(stored) > 1 and slab_shape(stored, whole, piece.offset, piece.size)
    if not shape:
        return
    bits, is_whole = 8 * piece.size, node.formulas.read_ranges[name] == (0, piece.size)
    if piece.size == whole and weight in pipeline.shapes:
        read = [*read, pitches_of(pipeline.shapes[weight], bits)]
    for pitches in read:
        if wanted := misfit(shape, bits, pitches, is_whole):
            raise BadInput(
                f"wrong shape: `{weight}` is {list(stored)} in "
                f"{pipeline.weights[weight].origin}, but is indexed as {list(wanted)}",
                next(v.span for v in node.dispatch.entry.resources if v.name == name),
                help="transpose it; or, if its elements are already in that order, "
                "reshape it or save it flat",
            )


def pitches_read(formulas: Formulas) -> dict[str, list[Pitches]]:
    """For each input, the pitches of each load that runs along two axes or more."""
    found: dict[str, list[Pitches]] = defaultdict(list)
    for load, facts in loads_in((output.value, Facts()) for output in formulas.outputs):
        coefficients = linear(load.args[0])[1]
        if any(atom.op in ("div", "field") and atom.is_data for atom in coefficients):
            continue  # it counts words or blocks, and the rows are hidden in the dividend
        if isinstance(array := load.cell.array, Input) and len(coefficients) > 1:
            outer = dimensions(coefficients, facts.about(load))[:-1]
            found[array.name].append(frozenset(dimension.unit for dimension in outer))
    return found


def pitches_of(shape: Sequence[int], bits: int) -> Pitches:
    """Those of an array of `bits` in all."""
    rows = (math.prod(shape[:axis]) for axis in range(1, len(shape)))
    return frozenset(bits // count for count in rows if 1 < count < math.prod(shape))


def misfit(shape: Shape, bits: int, pitches: Collection[int], is_whole: bool) -> Shape | None:
    """The shape that `pitches` want, if `shape` does not fit. `is_whole` if all is read."""
    element = bits // math.prod(shape)
    wanted = {p for p in pitches if element < p < bits and bits % p == 0 and p % element == 0}
    own = pitches_of(shape, bits)
    if own <= wanted or wanted <= own:
        return None
    # A pitch that does not divide a greater one is that of a field within a block.
    wanted = {p for p in wanted if all(other % p == 0 for other in wanted if other > p)}
    axes = [extent for extent in shape if extent > 1]
    for order in permutations(axes) if len(axes) <= MOST_PERMUTED_AXES else ():
        if (other := pitches_of(order, bits)) <= wanted or wanted <= other:
            return order
    if not is_whole or all(a % b == 0 for a, b in pairwise(sorted(own | wanted, reverse=True))):
        return None
    return tuple(a // b for a, b in pairwise([bits, *sorted(wanted, reverse=True), element]))


def slab_shape(shape: Shape, whole: int, offset: int, size: int) -> Shape | None:
    """The shape of `size` bytes from `offset` of an array of `whole` bytes, if they are rows."""
    for axis in range(len(shape)):
        row = whole // math.prod(shape[: axis + 1])
        if size % row == offset % row == 0:
            return (size // row, *shape[axis + 1 :])
    return None
