"""The sizes at which a kernel may change what it does, as far as its constants show."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lowering.launch.assume.linear import Forms, Linear
from lowering.launch.assume.ranges import Regions
from lowering.launch.assume.terms import LOADED, Term, Trace, Unknown

LIMITING = ("<", "==", "min", "max", "%", "/", "&")
# No buffer is this long, so such a constant is a sentinel or a mask of bits.
UNREACHABLE = 1 << 28
SCALAR_BYTES = 4


def special_sizes(trace: Trace, extent: Unknown, usual: int) -> list[int]:
    """Those that a test such as `n == 64` or `n < 4` sets apart from `usual` and above."""
    sizes = set()
    for term, side, constant, _ in _with_constants(trace, Forms({})):
        if term.op in ("==", "<") and not term.varies and term.sources & trace.bits[extent]:
            size = constant - side if term.op == "<" else constant
            if size > 0 and (term.op == "==" or size < usual):
                sizes.add(size)
    return sorted(sizes)


def largest_limit(trace: Trace) -> int:
    """The 8192 of `min(n, 8192)`, of `i / 256 < 32`, or of 32 turns by each of 256 invocations."""
    forms = Forms({})
    limits = [constant * _divisor(other) for _, _, constant, other in _with_constants(trace, forms)]
    regions = Regions(forms)
    for access in trace.accesses:
        region, parts = regions.at(access.path), forms.of(access.address).parts
        reaches = (abs(stride) * region.of_atom(atom)[1] for atom, stride in parts)
        limits.append(int(sum(filter(math.isfinite, reaches))) // SCALAR_BYTES + 1)
    return max((limit for limit in limits if limit < UNREACHABLE), default=0)


def _with_constants(trace: Trace, forms: Forms) -> Iterator[tuple[Term, int, int, Linear]]:
    """Each limiting op on an index and a constant: the constant's side and value, and the index."""
    for term in trace.terms:
        if term.op in LIMITING and not (term.sources & LOADED or term.operands[0].scalar.is_float):
            left, right = map(forms.of, term.operands)
            for side, (own, other) in enumerate([(left, right), (right, left)]):
                if other.parts and not own.parts:
                    yield term, side, int(own.constant), other


def _divisor(form: Linear) -> int:
    divisors = (atom.operands[1] for atom, _ in form.parts if atom.op == "/")
    return max((int(divisor.constant) for divisor in divisors if not divisor.parts), default=1)
