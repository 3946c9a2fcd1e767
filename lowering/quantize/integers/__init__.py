"""Whole models in integers: rewrites, ranges, and the converter."""
