"""The type and value of a literal (specification section 3.5)."""

import re

from grammar import ir
from grammar.constants.numbers import ABSTRACT_FLOAT, ABSTRACT_INT, NoValue, represent
from grammar.diagnostics import InvalidSource, Unsupported
from grammar.source import syntax
from grammar.types import BOOL, F16, F32, I32, U32

_HEX = "[0-9a-fA-F]"
_INTEGER = re.compile(rf"(0[xX]{_HEX}+|0|[1-9][0-9]*)(l?[iu])?")
_DECIMAL_FLOAT = re.compile(
    r"((?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+|0|[1-9][0-9]*)(l?f|h)?"
)
_HEX_FLOAT = re.compile(
    rf"(0[xX](?:{_HEX}+(?:\.{_HEX}*)?|\.{_HEX}+)(?:[pP][+-]?[0-9]+)?)((?<=[0-9])(?:l?f|h))?"
)
_SUFFIXES = {"i": I32, "u": U32, "f": F32, "h": F16}


def literal(node: syntax.Literal) -> ir.Literal:
    text = node.text
    if text in ("true", "false"):
        return ir.Literal(BOOL, node.span, text == "true")
    match = _INTEGER.fullmatch(text) or _DECIMAL_FLOAT.fullmatch(text) or _HEX_FLOAT.fullmatch(text)
    if not match:
        raise InvalidSource(
            f"`{text}` is not a number",
            node.span,
            help="write it as 12, 12u, 12i, 0xC, 1.5, 1.5f, 1.5h or 1e-3, with no leading zero",
        )
    digits, suffix = match.groups()
    if suffix and suffix not in _SUFFIXES:
        raise Unsupported(f"64-bit numbers such as `{text}` are not supported", node.span)
    is_integer = match.re is _INTEGER
    scalar = _SUFFIXES.get(suffix, ABSTRACT_INT if is_integer else ABSTRACT_FLOAT)
    read_float = float.fromhex if match.re is _HEX_FLOAT else float
    try:
        value = represent(int(digits, 0) if is_integer else read_float(digits), scalar)
    except (NoValue, OverflowError, ValueError):
        raise InvalidSource(f"this number does not fit in {scalar}", node.span) from None
    return ir.Literal(scalar, node.span, value)
