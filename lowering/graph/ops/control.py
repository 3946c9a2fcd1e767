"""Operations that run other graphs."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import numpy as np

from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.operation import ANY, Call, Operation, Result, require
from lowering.graph.traits import Trait


def _types(tensors: Iterable[Tensor]) -> list[Result]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _infer_while(call: Call) -> list[Result]:
    """Both graphs take the loop's state, in order. The body gives the next state."""
    cond, body = call.options["cond"], call.options["body"]
    require(isinstance(cond, Graph) and isinstance(body, Graph), "it needs `cond` and `body`")
    state = _types(call[position] for position in range(len(call.inputs)))
    for side in (cond.inputs, body.inputs, body.outputs):
        require(_types(side.values()) == state, f"the state {state} became {_types(side.values())}")
    verdicts = [(tensor.size, tensor.dtype) for tensor in cond.outputs.values()]
    require(verdicts == [(1, "bool")], "`cond` must give one bool")
    return state


def _while(op: Op, *state: np.ndarray) -> list[np.ndarray]:
    from lowering.graph.evaluate import evaluate  # it reads the table that this row is in

    def run(graph: Graph, values: list[np.ndarray]) -> list[np.ndarray]:
        return list(evaluate(graph, dict(zip(graph.inputs, values, strict=True))).values())

    values = list(state)
    while run(op.options["cond"], values)[0].item():
        values = run(op.options["body"], values)
    return values


OPERATIONS = [
    Operation(
        "WHILE",
        range(1, sys.maxsize),
        _infer_while,
        _while,
        ANY,
        "WhileOptions",
        {"cond": None, "body": None},
        moves=True,
        traits=Trait.SUMS | Trait.JUMPS | Trait.FLOAT_ONLY,
    )
]
