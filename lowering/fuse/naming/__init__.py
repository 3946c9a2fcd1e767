"""What a graph is called in the `classified as` line. Names come from structure alone."""

from lowering.fuse.naming.text import classification, is_epilogue

__all__ = ["classification", "is_epilogue"]
