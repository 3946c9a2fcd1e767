"""Models built by hand, and what verification makes of them."""

import numpy as np
import pytest

from lowering.emit import serialize
from lowering.graph.builder import Builder
from lowering.verify.check import verify_step
from lowering.verify.results import Mismatch

F = np.float32
UNIFORM = "@group(1) @binding(0) var<uniform> n: u32;"


def model(build, **inputs):
    """`build(op, *inputs)` gives `y`. An input is a shape, or a shape and a type."""
    builder = Builder()
    specs = {
        name: spec if isinstance(spec[0], tuple) else (spec, "float32")
        for name, spec in inputs.items()
    }
    tensors = {name: builder.input(*spec, name) for name, spec in specs.items()}

    def lift(value):
        is_numpy = isinstance(value, np.generic | np.ndarray)
        return builder.constant(np.asarray(value)) if is_numpy else value

    def op(kind, *operands, **options):
        return builder.op(kind, *map(lift, operands), **options)

    return serialize(builder.finish(tensors, {"y": build(op, *tensors.values())}))


def passes(step, built, **arguments):
    verification = verify_step(step, built, **arguments)
    assert verification.compared and not verification.warnings
    return verification


def fails(step, built, says="values of `y` differ", **arguments):
    with pytest.raises(Mismatch, match="compiler bug") as caught:
        verify_step(step, built, **arguments)
    assert says in caught.value.detail
