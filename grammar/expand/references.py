"""Follows values that refer to a module's variable: textures, samplers, and views of a buffer.

Such a value may be named by a `let` or passed to a function, but its variable is always known
before the kernel runs. So a function is copied for each choice of variables that it is called with.
What is left of the value at run time, such as a view's offset, is an ordinary value.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from typing import Any, Self

from grammar import ir
from grammar.rewrite import Rewriter
from grammar.types import Type

Roots = tuple[ir.Variable | None, ...]


class References(Rewriter):
    """A subclass says which expressions have a `root`, and rewrites them as `residue` values."""

    residue: Type

    def __init__(self) -> None:
        super().__init__()
        self._named: dict[ir.Symbol, tuple[ir.Variable, ir.Symbol]] = {}
        self._copies: dict[tuple[ir.Function, Roots], ir.Function] = {}

    def root(self, node: ir.Expression) -> ir.Variable | None:
        """The variable that `node` refers to, if it is of the kind that is followed."""
        is_named = isinstance(node, ir.Use) and node.symbol in self._named
        return self._named[node.symbol][0] if is_named and isinstance(node, ir.Use) else None

    def rebuild(self, node: Any) -> Any:
        match node:
            case ir.Use() if node.symbol in self._named:
                return ir.Use(self.residue, node.span, self._named[node.symbol][1])
            case ir.Let() if root := self.root(node.value):
                return ir.Let(node.span, self._name(node.symbol, root), self.apply(node.value))
            case ir.Call():
                function = self._copy(node.function, tuple(map(self.root, node.arguments)))
                return replace(node, function=function, arguments=self.apply(node.arguments))
        return super().rebuild(node)

    def _name(self, symbol: ir.Symbol, root: ir.Variable) -> ir.Symbol:
        self._named[symbol] = root, replace(symbol, type=self.residue)
        return self._named[symbol][1]

    def _copy(self, function: ir.Function, roots: Roots) -> ir.Function:
        if (function, roots) not in self._copies:
            inner = self._for_another_function()
            parameters = tuple(
                inner._name(parameter, root) if root else parameter
                for parameter, root in zip(function.parameters, roots, strict=True)
            )
            body = inner.apply(function.body)
            self._copies[function, roots] = replace(function, parameters=parameters, body=body)
        return self._copies[function, roots]

    def _for_another_function(self) -> Self:
        inner = copy(self)
        inner._done, inner._named = {}, {}
        return inner
