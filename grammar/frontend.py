"""The way through the front end: preprocess, tokenize, parse, check."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from grammar import ir
from grammar.check.module import check_module
from grammar.diagnostics import Span
from grammar.limits import recursion_room
from grammar.source import syntax
from grammar.source.parser import parse
from grammar.source.preprocess import preprocess
from grammar.source.tokens import digest, tokenize
from grammar.types import is_byte_buffer


def load(
    text: str,
    file: str,
    *,
    defines: Mapping[str, str] | None = None,
    include_dirs: Sequence[str | Path] = (),
) -> ir.Module:
    """The typed module in `text`. An `#include` is looked for beside `file` first."""
    with recursion_room():
        source = preprocess(text, file, defines or {}, include_dirs)
        tokens = tokenize(source.lines)
        nodes = parse(tokens)
        start = Span(file, 1, 1, 1, text.partition("\n")[0].rstrip())
        module = check_module(nodes, start, is_template=source.is_template)
        if any(is_byte_buffer(variable.type) for variable in module.variables):
            from grammar.expand.buffer_views import without_views

            module = without_views(module)
    plain = _write_slots("\n".join(line.code for line in source.lines), nodes, module)
    return replace(module, text=plain, digest=digest(tokens), includes=source.includes)


def _write_slots(text: str, nodes: Sequence[syntax.Node], module: ir.Module) -> str:
    """`text` with each `@group` and `@binding` that was left out, and uniforms called uniform."""
    buffers = {variable.name: variable for variable in module.variables if variable.slot}
    pieces, position = [], 0
    for node in nodes:
        if isinstance(node, syntax.Value) and (buffer := buffers.get(node.name)):
            pieces.append(text[position : node.offset])
            position = node.offset
            written = [attribute.name for attribute in node.attributes]
            for name, number in zip(("group", "binding"), buffer.slot or (), strict=True):
                if name not in written:
                    pieces.append(f"@{name}({number}) ")
            if buffer.space == "uniform":
                pieces.append("var<uniform>")
                position = text.index(">", position) + 1
    return "".join(pieces) + text[position:] + "\n"
