"""The networks of `benchmarks/frameworks.py`, and a program that runs them on each framework."""
