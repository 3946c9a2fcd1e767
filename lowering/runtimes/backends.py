"""Anything that can run or compile a model is a module with a function `attempt`.

`attempt(config, model, feeds)` raises CompileError if the model is refused.
"""

from __future__ import annotations

from lowering.runtimes import interpreter, vela

# By the `tool` that a device profile names.
BACKENDS = {"interpreter": interpreter.attempt, "vela": vela.attempt}
