"""Arithmetic on each element alone."""
