"""Chooses between equal forms of a quantized graph, with Vela as the cost model."""
