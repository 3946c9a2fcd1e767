"""Families of operations that the stages treat alike, read from the traits in the table."""

from __future__ import annotations

from lowering.graph.ir import Op
from lowering.graph.table import OPERATIONS
from lowering.graph.traits import Trait


def having(traits: Trait, without: Trait = Trait.NONE) -> tuple[str, ...]:
    """The operations that have any of `traits`, in the table's order."""
    rows = OPERATIONS.values()
    return tuple(row.kind for row in rows if row.traits & traits and not row.traits & without)


ELEMENTWISE = frozenset(having(Trait.ELEMENTWISE))
COMPARISONS = having(Trait.COMPARISON)
NAMED_CLAMPS = having(Trait.CLAMP)
REDUCTIONS = having(Trait.REDUCTION)
ARG_REDUCTIONS = having(Trait.POSITION)
SOFTMAXES = having(Trait.SOFTMAX)
VIEWS = having(Trait.VIEW)
MOVES = tuple(kind for kind, row in OPERATIONS.items() if row.moves)
IMAGE_OPS = having(Trait.IMAGE)
POOLS = having(Trait.POOL)
PRODUCTS = having(Trait.PRODUCT)
WEIGHTED = having(Trait.WEIGHTED)
CONVOLUTIONS = tuple(kind for kind in WEIGHTED if kind in IMAGE_OPS)


def channel_axis(op: Op) -> int:
    """The axis of a weighted op's weights that its output channels lie along."""
    return 3 if op.kind == "DEPTHWISE_CONV_2D" else 0


def data_position(op: Op) -> int:
    """Which operand holds the elements that the op works on."""
    return OPERATIONS[op.kind].data


def bias_position(op: Op) -> int:
    return 3 if op.kind == "TRANSPOSE_CONV" else 2
