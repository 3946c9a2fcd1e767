"""Makes a graph smaller and faster without changing what it computes."""

from lowering.fuse.optimizer import optimize, run_passes
from lowering.graph.rewriting.promises import Promises

__all__ = ["Promises", "optimize", "run_passes"]
