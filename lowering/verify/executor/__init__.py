"""Runs a kernel in NumPy with WGSL's semantics, a batch of workgroups at once."""
