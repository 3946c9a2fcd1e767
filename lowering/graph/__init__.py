"""The operator graph, its table of operations and its checker."""
