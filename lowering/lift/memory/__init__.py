"""Memory in SSA form: what each load reads, and whether accesses race."""
