"""Tensors whose axes are index variables, and the buffers that they come from."""
