"""The interpreter that runs a kernel on symbols: statements, values and built-ins."""
