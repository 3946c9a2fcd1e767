"""The sizes at which a kernel may change what it does, as far as its constants show."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lowering.formula.core.linear import linear, minus
from lowering.formula.core.nodes import Div
from lowering.formula.core.terms import Integer, integer
from lowering.launch.assume.forms import LONGEST_SHIFT, Forms, parts
from lowering.launch.assume.regions import Regions
from lowering.launch.assume.terms import LOADED, Term, Trace

LIMITING = ("<", "==", "min", "max", "%", "/", "&", ">>")
# No buffer is this long, so such a constant is a sentinel or a mask of bits.
UNREACHABLE = 1 << 28
SCALAR_BYTES = 4


def largest_limit(trace: Trace) -> int:
    """The 8192 of `min(n, 8192)`, of `i / 256 < 32`, or of 32 turns by each of 256 invocations."""
    forms = Forms({})
    limits = [limit for term in trace.terms for limit in _limits(term, forms)]
    regions = Regions(forms)
    for access in trace.accesses:
        region, strides = regions.at(access.path), parts(forms.of(access.address))
        reaches = (abs(stride) * region.range(atom)[1] for atom, stride in strides.items())
        limits.append(int(sum(filter(math.isfinite, reaches))) // SCALAR_BYTES + 1)
    return max((limit for limit in limits if limit < UNREACHABLE), default=0)


def _limits(term: Term, forms: Forms) -> Iterator[int]:
    """The sizes from which each number in a limiting op on an index may show."""
    if term.op not in LIMITING or term.sources & LOADED or term.operands[0].scalar.is_float:
        return
    left, right = map(forms.of, term.operands)
    if term.op == ">>" and isinstance(right, Integer):
        right = integer(1 << min(right.value, LONGEST_SHIFT))
    offset, factors = linear(minus(left, right))
    if factors:
        divisor = max((atom.divisor for atom in factors if isinstance(atom, Div)), default=1)
        yield from (abs(number) * divisor for number in (offset, *factors.values()))
