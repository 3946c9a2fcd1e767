"""Which ops get which precision, and the model that comes of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.graph.ir import Graph, Op, Tensor


@frozen
class Choice:
    """The ops with int16 activations, and those with int4 weights. All else is int8."""

    int16: frozenset[Op] = frozenset()
    int4: frozenset[Op] = frozenset()


@frozen
class Converted:
    """`twins` has the tensor that holds each of the float graph's, unless it is the very same."""

    graph: Graph
    diagnostics: Sequence[Diagnostic] = ()
    twins: Mapping[Tensor, Tensor] = field(default_factory=dict)
