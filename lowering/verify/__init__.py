"""Runs a kernel and its model by independent means, and compares them."""
