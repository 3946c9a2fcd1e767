"""Where the last bit of a float can change a result by a whole step, as in `floor(x / 41)`."""

from __future__ import annotations

from lowering.graph.ir import Op
from lowering.graph.kinds import PRODUCTS, SOFTMAXES, having
from lowering.graph.traits import Trait

JUMPS = having(Trait.JUMPS)
# These round their terms, and add them in any order, so no kernel can count on their last bit.
BLURS = frozenset({*PRODUCTS, *SOFTMAXES})


def is_jump(op: Op) -> bool:
    """Whether it rounds, compares or reinterprets its operands. A loop may do any of these."""
    return op.kind in JUMPS or not op.output.dtype.startswith("float")
