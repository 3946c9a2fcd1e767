"""What a piece of the program may change, found without running it."""

from __future__ import annotations

import functools

from grammar import ir
from grammar.frozen import frozen
from grammar.types import Pointer
from grammar.walk import walk

Root = ir.Variable | ir.Symbol
"""A variable, or a pointer that was made outside the piece."""


@frozen
class Effects:
    written: tuple[Root, ...]
    returns: bool
    retries: bool  # it has a compare-exchange of its own, not in an inner loop
    guesses: tuple[ir.Variable, ...]  # the variables that say what that exchange expects


@functools.lru_cache(1024)
def effects_of(piece: ir.Loop | ir.Function) -> Effects:
    nodes = list(walk(*piece.body) if isinstance(piece, ir.Function) else walk(piece))
    lets = {
        n.symbol: n.value
        for n in nodes
        if isinstance(n, ir.Let) and isinstance(n.symbol.type, Pointer)
    }

    def root(pointer: ir.Expression) -> Root:
        while not isinstance(pointer, ir.Address):
            if isinstance(pointer, ir.Use) and pointer.symbol not in lets:
                return pointer.symbol
            assert isinstance(pointer, ir.Use | ir.Index | ir.Field)
            pointer = lets[pointer.symbol] if isinstance(pointer, ir.Use) else pointer.base
        return pointer.variable

    written: list[Root] = []
    for node in nodes:
        if isinstance(node, ir.Store):
            written.append(root(node.pointer))
        elif (
            isinstance(node, ir.Builtin)
            and node.name.startswith("atomic")
            and node.name != "atomicLoad"
        ):
            written.append(root(node.arguments[0]))
        elif isinstance(node, ir.Call):
            passed: dict[Root, ir.Expression] = dict(
                zip(node.function.parameters, node.arguments, strict=True)
            )
            written += [
                root(passed[r]) if r in passed else r for r in effects_of(node.function).written
            ]
    declared = {node.variable for node in nodes if isinstance(node, ir.Declare)}
    inner = [node for node in nodes if isinstance(node, ir.Loop) and node is not piece]
    exchanges = [
        n for n in nodes if isinstance(n, ir.Builtin) and n.name == "atomicCompareExchangeWeak"
    ]
    expected = walk(*(exchange.arguments[1] for exchange in exchanges))
    return Effects(
        written=tuple(dict.fromkeys(root for root in written if root not in declared)),
        returns=any(isinstance(node, ir.Return) for node in nodes),
        retries=bool(exchanges) and not inner,
        guesses=tuple(n.variable for n in expected if isinstance(n, ir.Address)),
    )
