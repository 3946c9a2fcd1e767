"""Functions written in WGSL that stand in for a built-in function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from grammar import ir
from grammar.check.module import check_functions
from grammar.check.scope import Meaning
from grammar.diagnostics import Span
from grammar.rewrite import Rewriter
from grammar.source import syntax
from grammar.source.parser import parse
from grammar.source.preprocess import preprocess
from grammar.source.tokens import tokenize
from grammar.types import Matrix, Scalar, Struct, Vector

_FILE = "<built-in>"


def library_call(
    text: str,
    names: Mapping[str, Meaning],
    function: str,
    arguments: Sequence[ir.Expression],
    span: Span,
) -> ir.Call:
    """A call of a `function` in `text`, which may use `names`. Its messages point at `span`."""
    called = _Placed(span).apply(check_functions(_parsed(text), names)[function])
    return ir.Call(called.result, span, called, tuple(arguments))


@lru_cache(maxsize=256)
def _parsed(text: str) -> Sequence[syntax.Node]:
    return parse(tokenize(preprocess(text, _FILE, {}, ()).lines))


class _Placed(Rewriter):
    untouched = (Scalar, Vector, Matrix, Struct)

    def __init__(self, span: Span) -> None:
        super().__init__()
        self._span = span

    def rebuild(self, node: Any) -> Any:
        if isinstance(node, Span):
            return self._span if node.file == _FILE else node
        return super().rebuild(node)
