"""Makes a graph for the longest input right for every shorter one, at the same static shapes."""

from lowering.fuse.lengths.bounding import Bounded, PortNeeds, bounded

__all__ = ["Bounded", "PortNeeds", "bounded"]
