"""Moves transposes and reshapes through a graph until they cancel."""
