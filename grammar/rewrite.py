"""Rewriting of the typed program. What does not change keeps its identity."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any

from grammar import ir
from grammar.constants.fold import fold
from grammar.diagnostics import Span
from grammar.types import Matrix, Scalar, Struct, Vector


class Rewriter:
    """Copies a tree of nodes, and folds what changed. A subclass overrides `rebuild`."""

    untouched: tuple[type, ...] = (Span, Scalar, Vector, Matrix, Struct, ir.Literal)

    def __init__(self) -> None:
        # By identity, so that shared nodes stay shared. The old node is held to keep its id taken.
        self._done: dict[int, tuple[Any, Any]] = {}

    def apply(self, node: Any) -> Any:
        if isinstance(node, self.untouched):
            return node
        if isinstance(node, tuple):
            parts = [self.apply(part) for part in node]
            return node if all(a is b for a, b in zip(parts, node, strict=True)) else tuple(parts)
        if not is_dataclass(node):
            return node
        if id(node) not in self._done:
            self._done[id(node)] = node, self.rebuild(node)
        return self._done[id(node)][1]

    def rebuild(self, node: Any) -> Any:
        """`node` with each of its parts rewritten."""
        changes = {}
        for field in fields(node):
            old = getattr(node, field.name)
            if (new := self.apply(old)) is not old:
                changes[field.name] = new
        if not changes:
            return node
        node = replace(node, **changes)
        return fold(node) if isinstance(node, ir.Expression) else node
