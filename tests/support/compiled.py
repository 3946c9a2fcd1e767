"""Compiles a kernel's body without the compiler's own check, so that the test is the judge."""

import numpy as np

import nxpu
from tests.support.command import Model
from tests.support.references import assert_matches
from tests.support.steps import wgsl

RENAMING = ("RESHAPE", "TRANSPOSE")
GENERIC = {"WHILE", "GATHER", "GATHER_ND", "SCATTER_ND"}


class Compiled(Model):
    """The arguments are those of `wgsl`, then those of `nxpu.compile`."""

    def __init__(self, body, buffers="x y!", size=8, more="", **options):
        source = nxpu.Source("enable subgroups; " + wgsl(body, buffers, size, more))
        self.result = nxpu.compile(source, **{"verify": "none", **options})
        super().__init__(self.result.model)
        self.report = self.result.report["models"][0]
        self.arithmetic = [op for op in self.ops if op not in RENAMING]
        self.misses = [(miss["key"], miss["fallback"]) for miss in self.result.report["misses"]]

    def __call__(self, **feeds):
        """Words are fed as bytes to a model that takes them apart."""
        for name, port in self.inputs.items():
            if np.dtype(port["dtype"]).itemsize == 1:
                feeds[name] = feeds[name].view(port["dtype"])
        return super().__call__(**feeds)

    def check(self, expected, **feeds):
        """`y` is `expected`. Every tensor must have exactly as many elements as its array."""
        assert_matches(self(**feeds)["y"], expected)

    @property
    def is_native(self):
        return not self.misses and GENERIC.isdisjoint(self.ops)


def each(count, body, buffers="x y!", **options):
    """A kernel that runs `body` for each `i` below `count`."""
    guarded = f"if (i >= {count}) {{ return; }} {body}"
    return Compiled(guarded, buffers, dispatch=[-(-count // 8)], **options)


def uniform(name, scalar="u32"):
    return f"@group(1) @binding(0) var<uniform> {name}: {scalar};"


def integers(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)
