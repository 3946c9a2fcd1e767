"""Operators that kernels spell out in pieces. Each is found once, on the linked graph."""
