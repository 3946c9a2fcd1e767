"""Lines to tokens, with the `<` and `>` of template lists told apart from comparisons."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from grammar import limits
from grammar.diagnostics import InvalidSource, Span
from grammar.source.lines import Line

_KEYWORDS = """alias break case const const_assert continue continuing default diagnostic discard
    else enable fn for if let loop override requires return struct switch var while"""
_PUNCTUATION = {
    "(": "LPAR", ")": "RPAR", "[": "_LSQB", "]": "RSQB", "{": "LBRACE", "}": "_RBRACE",
    ",": "_COMMA", ".": "_DOT", ":": "_COLON", ";": "_SEMICOLON", "@": "_AT", "->": "_ARROW",
    "=": "_EQUAL", "_": "UNDERSCORE", "||": "OR_OR", "&&": "AND_AND", "|": "OR", "^": "XOR",
    "&": "AND", "+": "PLUS", "-": "MINUS", "*": "STAR",
}  # fmt: skip
_CLASSES = {
    "BOOLEAN": "true false",
    "EQUALITY": "== !=",
    "ORDER": "< <= > >=",
    "SHIFT": "<< >>",
    "DIVIDE": "/ %",
    "NOT": "! ~",
    "STEP": "++ --",
    "UPDATE": "+= -= *= /= %= &= |= ^= <<= >>=",
}
TERMINALS = (
    {word: word.upper() for word in _KEYWORDS.split()}
    | _PUNCTUATION
    | {text: terminal for terminal, texts in _CLASSES.items() for text in texts.split()}
)
"""The terminal of `wgsl.lark` for each token with a fixed spelling."""

_BLANK = r"\s\u200e\u200f"
_TOKEN = re.compile(
    rf"""(?P<NUMBER>0[xX][0-9a-fA-F.]*(?:[pP][+-]?)?\w*
                   |(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?)?\w*)
        |(?P<NAME>[^{_BLANK}\x00-@\[-^`{{-\x7f][^{_BLANK}\x00-/:-@\[-^`{{-\x7f]*)
        |--(?=\s*(?:[;)]|$))|\+\+|->|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?
        |[^{_BLANK}]""",
    re.VERBOSE,
)


@dataclass(slots=True)
class Token:
    """`type` is a terminal of the grammar. `offset` counts in the preprocessed text."""

    type: str
    text: str
    span: Span
    offset: int


def tokenize(lines: Iterable[Line]) -> list[Token]:
    return _mark_template_lists(_scan(lines))


def digest(tokens: list[Token]) -> str:
    return hashlib.sha256(" ".join(token.text for token in tokens).encode()).hexdigest()


def _scan(lines: Iterable[Line]) -> Iterator[Token]:
    offset = count = 0
    for line in lines:
        for match in _TOKEN.finditer(line.code):
            text, span = match[0], line.span(*match.span())
            terminal = TERMINALS.get(text) or match.lastgroup
            if terminal is None or (terminal == "NAME" and not text.isidentifier()):
                raise _stray_character(text, span)
            count += 1
            limits.enforce(count, limits.TOKENS, "tokens", span)
            yield Token(terminal, text, span, offset + match.start())
        offset += len(line.code) + 1


def _stray_character(text: str, span: Span) -> InvalidSource:
    stray = next((one for one in text if not f"a{one}".isidentifier()), text[0])
    shown = f"`{stray}`" if stray.isascii() and stray.isprintable() else f"U+{ord(stray):04X}"
    return InvalidSource(
        f"unexpected character {shown}",
        span,
        help="write `select(if_false, if_true, condition)`" if stray == "?" else "remove it",
    )


def _mark_template_lists(scanned: Iterable[Token]) -> list[Token]:
    """Template list discovery (specification section 3.9)."""
    tokens: list[Token] = []
    candidates: list[tuple[Token, int]] = []  # each `<` after a name, with its bracket depth
    depth = 0
    for token in scanned:
        while token.text[0] == ">" and candidates and candidates[-1][1] == depth:
            candidates.pop()[0].type = "TEMPLATE_START"
            if token.text == ">":
                token.type = "TEMPLATE_END"
                break
            tokens.append(Token("TEMPLATE_END", ">", token.span, token.offset))
            token = Token(TERMINALS[token.text[1:]], token.text[1:], token.span, token.offset + 1)
        if token.text == "<" and tokens and tokens[-1].type in ("NAME", "VAR"):
            candidates.append((token, depth))
        elif token.text in ("(", "["):
            depth += 1
        elif token.text in (")", "]", "&&", "||"):
            while candidates and candidates[-1][1] >= depth:
                candidates.pop()
            if token.text in (")", "]"):
                depth = max(depth - 1, 0)
        elif token.text in ("=", ";", "{", ":") or token.type == "UPDATE":
            candidates.clear()
            depth = 0
        tokens.append(token)
    return tokens
