"""Loops: how long each one runs, and whether it is summarized, unrolled or kept."""
