"""The sizes at which a kernel may change what it does, as far as its constants show."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lowering.launch.assume.linear import LONGEST_SHIFT, Forms, Linear
from lowering.launch.assume.ranges import Regions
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
        region, parts = regions.at(access.path), forms.of(access.address).parts
        reaches = (abs(stride) * region.of_atom(atom)[1] for atom, stride in parts)
        limits.append(int(sum(filter(math.isfinite, reaches))) // SCALAR_BYTES + 1)
    return max((limit for limit in limits if limit < UNREACHABLE), default=0)


def _limits(term: Term, forms: Forms) -> Iterator[int]:
    """The sizes from which each number in a limiting op on an index may show."""
    if term.op not in LIMITING or term.sources & LOADED or term.operands[0].scalar.is_float:
        return
    left, right = map(forms.of, term.operands)
    if term.op == ">>" and not right.parts:
        right = Linear((), 1 << min(right.constant, LONGEST_SHIFT))
    if (both := left - right).parts:
        numbers = [both.constant, *(factor for _, factor in both.parts)]
        yield from (abs(int(number)) * _divisor(both) for number in numbers)


def _divisor(form: Linear) -> int:
    divisors = (atom.operands[1] for atom, _ in form.parts if atom.op == "/")
    return max((int(divisor.constant) for divisor in divisors if not divisor.parts), default=1)
