"""Terms that only move data: views, selects, scatters, windows and resizes."""
