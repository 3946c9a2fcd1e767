"""How much the front end takes. Each limit is far above real use, and refuses quickly."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from grammar.diagnostics import Span, Unsupported

SOURCE_CHARACTERS = 4_000_000  # of a file with all that it includes
LINES = 100_000  # of one file
TOKENS = 250_000
INCLUDES = 1_000
INCLUDE_DEPTH = 32
MACRO_DEPTH = 64
MACRO_CHARACTERS = 4_000_000  # produced by all expansions together
MACRO_EXPANSIONS = 200_000
NESTING = 1_000  # blocks, expressions and types inside one another, counted through calls
OPERATORS_PER_LEVEL = 10  # so many operators of a chain such as `a + b + c` count as one level
CALL_DEPTH = 128
INLINED_CALLS = 100_000  # of one function, with those that its callees make
TYPE_NESTING = 64
TYPE_BYTES = 1 << 32
VALUE_BYTES = 1 << 20  # of a constant, or a variable that is no buffer
WORKGROUP_INVOCATIONS = 4_096

_FRAMES_PER_NODE = 12


def enforce(
    amount: int, limit: int, what: str, span: Span, help: str = "simplify the kernel, or split it"
) -> None:
    """Refuse `amount` if it is past `limit`. `what` names the unit: "levels of nesting"."""
    if amount > limit:
        raise Unsupported(f"more than {limit:,} {what}, which is the limit", span, help=help)


@contextmanager
def recursion_room() -> Iterator[None]:
    """Let plain recursion reach the bottom of any program that is within the limits."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, NESTING * OPERATORS_PER_LEVEL * _FRAMES_PER_NODE))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
