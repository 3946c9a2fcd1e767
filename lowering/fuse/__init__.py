"""Makes a graph smaller and faster without changing what it computes."""

from lowering.fuse.optimizer import optimize

__all__ = ["optimize"]
