"""Graphs to and from the bytes of a `.tflite` file."""

from lowering.emit.reader import Model, read
from lowering.emit.writer import DEFAULT_SIGNATURE, chunks, serialize, tensor_names

__all__ = ["DEFAULT_SIGNATURE", "Model", "chunks", "read", "serialize", "tensor_names"]
