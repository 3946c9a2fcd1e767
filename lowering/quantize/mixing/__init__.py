"""Mixed precision: the cheapest type for each op that meets a target."""
