"""From the graph of a one-token step to a language model, as LiteRT-LM asks for it.

roles → attention (with positions, caches) → signatures (with batching) → checking → bundle
"""
