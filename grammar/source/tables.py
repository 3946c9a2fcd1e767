"""Lark's parser for `wgsl.lark`."""

from pathlib import Path

from lark import Lark, Transformer

_GRAMMAR = Path(__file__).parent.parent / "wgsl.lark"


def build_parser(transformer: Transformer) -> Lark:
    return Lark(_GRAMMAR.read_text("utf-8"), parser="lalr", lexer="basic", transformer=transformer)
