"""From a syntax tree to the typed module."""
