"""Operations that run other graphs."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import numpy as np

from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.operation import ANY, FLOAT, Call, Operation, Result, require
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


def _infer_composite(call: Call) -> list[Result]:
    """A device may know the op by its name. Any other runtime runs the decomposition."""
    inner = call.options["decomposition"]
    require(isinstance(inner, Graph), "it needs a `decomposition`")
    operands = _types(call[position] for position in range(len(call.inputs)))
    require(_types(inner.inputs.values()) == operands, "the decomposition takes other operands")
    return _types(inner.outputs.values())


def _run(graph: Graph, values: Iterable[np.ndarray]) -> list[np.ndarray]:
    from lowering.graph.evaluate import evaluate  # it reads the table that these rows are in

    return list(evaluate(graph, dict(zip(graph.inputs, values, strict=True))).values())


def _while(op: Op, *state: np.ndarray) -> list[np.ndarray]:
    values = list(state)
    while _run(op.options["cond"], values)[0].item():
        values = _run(op.options["body"], values)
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
    ),
    Operation(
        "STABLEHLO_COMPOSITE",
        range(1, sys.maxsize),
        _infer_composite,
        lambda op, *operands: _run(op.options["decomposition"], operands),
        FLOAT,
        "StableHLOCompositeOptions",
        {"name": "", "decomposition": None, "composite_attributes": b""},
        traits=Trait.SUMS | Trait.APPROXIMATE,
    ),
]
