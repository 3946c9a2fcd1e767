"""Makes a graph smaller and faster without changing what it computes."""

from lowering.fuse.optimizer import optimize
from lowering.graph.rewriting.promises import Promises

__all__ = ["Promises", "optimize"]
