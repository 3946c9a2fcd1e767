"""Anything that can run or compile a model is one function, `attempt(config, model, runs)`.

It raises Absent if its software is not installed, and Refused if that does not take the model.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowering.runtimes.outcome import Outcome, Runs

# The module of each `tool` that a device profile may name. It is imported only when it is used.
BACKENDS = {
    "interpreter": "engines.cpu",
    "gpu": "engines.gpu",
    "micro": "engines.micro",
    "openvino": "engines.openvino",
    "vela": "vela",
    "aot": "aot",
}
COMPILERS = ("vela", "aot")


def attempt(tool: str, config: str, model: bytes, runs: Runs) -> Outcome:
    return import_module(f"{__package__}.{BACKENDS[tool]}").attempt(config, model, runs)
