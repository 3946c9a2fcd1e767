"""What the samples show of a float graph."""
