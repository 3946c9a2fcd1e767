"""Runs a WebGPU program with a recorder inside, and keeps its trace."""
