"""Short ways to put a fragment of WGSL through the front end."""

import pytest

from grammar.diagnostics import CompileError
from grammar.frontend import load


def kernel(body="", declarations=""):
    return f"{declarations}\n@compute @workgroup_size(1) fn main() {{\n{body}\n}}\n"


def entry_of(body="", declarations=""):
    (entry,) = load(kernel(body, declarations), "k.wgsl").entry_points
    return entry


def refusal(text, kind=CompileError, file="k.wgsl", **options):
    with pytest.raises(kind) as caught:
        load(text, file, **options)
    return caught.value.diagnostic


def marked(diagnostic):
    """The text that a diagnostic underlines."""
    span = diagnostic.span
    return span.text[span.column - 1 :][: span.length]
