"""Holds a model to the real runtime or compiler of each device, where one is installed."""
