"""Says of every rewrite on floats why it keeps the kernel's values.

`terms.py` lists the rewrites on formulas, and `graphs.py` those on graphs. Each is named by its
function. A rewrite that is missing here cannot be registered, or fails the tests.
"""
