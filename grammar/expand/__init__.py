"""Textures, buffer views and subgroup matrices, rewritten as arrays and ordinary functions."""
