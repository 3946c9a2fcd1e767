"""A record of something that did not get the form that was wanted."""

from __future__ import annotations

from grammar.diagnostics import Span
from grammar.frozen import frozen


@frozen
class Miss:
    """`key` describes structure only, so the same idiom in two kernels has the same key.

    `fallback` is what was used instead. `device` is None for the generic lowering.
    """

    key: str
    fallback: str
    reason: str
    span: Span | None
    device: str | None = None
    count: int = 1
