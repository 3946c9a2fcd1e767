"""The public Python API. Only the names listed here are kept stable between versions."""

from grammar.diagnostics import CompileError, Diagnostic, Span
from lowering.launch.manifest import Source
from lowering.version import VERSION as __version__
from nxpu.compiler import Result, compile
from nxpu.pipeline import Pipeline, Range

__all__ = [
    "CompileError",
    "Diagnostic",
    "Pipeline",
    "Range",
    "Result",
    "Source",
    "Span",
    "__version__",
    "compile",
]
