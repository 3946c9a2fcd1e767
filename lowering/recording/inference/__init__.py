"""Finds the run that a trace repeats, and its inputs, weights, state and outputs."""
