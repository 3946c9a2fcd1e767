"""Local rewrites. Each states its identity, and returns None where that does not apply."""
