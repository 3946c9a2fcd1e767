"""Templates: the directives of C's preprocessor, applied line by line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from grammar import limits
from grammar.diagnostics import BadInput, InvalidSource, Span
from grammar.frozen import frozen
from grammar.source.conditions import holds
from grammar.source.lines import Line, split_lines
from grammar.source.macros import Macros
from grammar.text import decode

_DIRECTIVE = re.compile(r"\s*#\s*(\w*)(.*)")
_INCLUDED_NAME = re.compile(r'"([^"]+)"|<([^>]+)>|([^\s"<]+)')
_MOST_BYTES_PER_CHARACTER = 4


@frozen
class Source:
    """The lines that are left for the parser, and the files that were included."""

    lines: tuple[Line, ...]
    includes: tuple[str, ...]
    is_template: bool


@dataclass(slots=True)
class _Conditional:
    span: Span
    settled: bool  # no later branch can be taken
    active: bool = False
    has_else: bool = False


def preprocess(
    text: str, file: str, defines: Mapping[str, str], include_dirs: Sequence[str | Path]
) -> Source:
    preprocessor = _Preprocessor(Macros(defines), [Path(folder) for folder in include_dirs])
    preprocessor.read(text, file, 0)
    return Source(
        tuple(preprocessor.lines),
        tuple(dict.fromkeys(preprocessor.includes)),
        preprocessor.saw_directive or bool(defines),
    )


class _Preprocessor:
    def __init__(self, macros: Macros, folders: list[Path]) -> None:
        self.lines: list[Line] = []
        self.includes: list[str] = []
        self.saw_directive = False
        self._macros = macros
        self._folders = folders
        self._characters = 0
        self._read_once: set[str] = set()

    def read(self, text: str, file: str, depth: int) -> None:
        self._characters += len(text)
        limits.enforce(
            self._characters, limits.SOURCE_CHARACTERS, "characters of source", Span(file, 1, 1)
        )
        lines = split_lines(text, file)
        self._macros.reserve_placeholders(lines)
        conditionals: list[_Conditional] = []
        for line, code in _join_continuations(lines):
            active = not conditionals or conditionals[-1].active
            if directive := _DIRECTIVE.match(code):
                self.saw_directive = True
                name, rest, span = directive[1], directive[2].strip(), line.whole()
                if name in ("if", "ifdef", "ifndef"):
                    conditionals.append(_Conditional(span, settled=not active))
                    self._enter_branch(conditionals[-1], name, rest, span)
                elif name in ("elif", "elifdef", "elifndef", "else", "endif"):
                    self._leave_branch(conditionals, name, rest, span)
                elif active:
                    self._obey(name, rest, span, depth)
            elif active and code:
                self.lines.append(self._macros.expand_line(line))
        if conditionals:
            raise InvalidSource(
                "this conditional is never closed", conditionals[-1].span, help="add `#endif`"
            )

    def _enter_branch(self, conditional: _Conditional, name: str, rest: str, span: Span) -> None:
        conditional.active = not conditional.settled and self._is_taken(name, rest, span)
        conditional.settled |= conditional.active
        conditional.has_else = name == "else"

    def _leave_branch(self, stack: list[_Conditional], name: str, rest: str, span: Span) -> None:
        if not stack:
            raise InvalidSource(f"`#{name}` without `#if`", span)
        if name == "endif":
            stack.pop()
        elif stack[-1].has_else:
            raise InvalidSource(f"`#{name}` after `#else`", span)
        else:
            self._enter_branch(stack[-1], name, rest, span)

    def _is_taken(self, name: str, rest: str, span: Span) -> bool:
        if name.endswith("def"):
            return (_macro_name(name, rest, span) in self._macros) != name.endswith("ndef")
        return name == "else" or holds(rest, self._macros, span)

    def _obey(self, name: str, rest: str, span: Span, depth: int) -> None:
        match name:
            case "define":
                self._macros.define(rest, span)
            case "undef":
                self._macros.undefine(_macro_name(name, rest, span))
            case "include":
                self._include(rest, span, depth + 1)
            case "pragma" if rest == "once":
                self._read_once.add(os.path.realpath(span.file))
            case "error":
                raise BadInput(f"#error {rest}", span, help="check the values given with -D")
            case _ if name or rest:
                raise InvalidSource(
                    f"unknown directive `#{name}`",
                    span,
                    help="known are #define, #undef, #if, #ifdef, #ifndef, #elif, #else, #endif, "
                    "#include, #error and #pragma once",
                )

    def _include(self, rest: str, span: Span, depth: int) -> None:
        advice = "if a file includes itself, guard it with `#ifndef` or `#pragma once`"
        limits.enforce(depth, limits.INCLUDE_DEPTH, "includes inside one another", span, advice)
        limits.enforce(len(self.includes) + 1, limits.INCLUDES, "includes", span)
        path = self._find(rest, span)
        self.includes.append(str(path))
        if os.path.realpath(path) in self._read_once:
            return
        most = limits.SOURCE_CHARACTERS * _MOST_BYTES_PER_CHARACTER
        try:
            limits.enforce(path.stat().st_size, most, "bytes in an included file", span)
            data = path.read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}", span) from None
        self.read(decode(data, str(path)), str(path), depth)

    def _find(self, rest: str, span: Span) -> Path:
        match = _INCLUDED_NAME.fullmatch(rest)
        if not match:
            raise InvalidSource("`#include` needs a file name", span, help='write #include "FILE"')
        name = match[match.lastindex or 0]
        folders = [Path(span.file).parent, *self._folders]
        for folder in folders:
            if os.path.isfile(folder / name):
                return folder / name
        raise BadInput(
            f"cannot find the included file `{name}`",
            span,
            help=f"looked in {', '.join(map(str, folders))}; add its folder with -I DIR",
        )


def _macro_name(directive: str, rest: str, span: Span) -> str:
    if not rest or not rest.split()[0].isidentifier():
        raise InvalidSource(f"`#{directive}` needs the name of a macro", span)
    return rest.split()[0]


def _join_continuations(lines: list[Line]) -> Iterator[tuple[Line, str]]:
    """Each line with its code. A directive's code takes in the lines that continue it."""
    remaining = iter(lines)
    for line in remaining:
        parts = [line.code]
        if line.code.lstrip().startswith("#"):
            while parts[-1].endswith("\\") and (following := next(remaining, None)):
                parts.append(following.code)
        elif line.code.endswith("\\"):
            line = Line(line.file, line.number, line.text, line.code[:-1])
        yield line, " ".join(part.removesuffix("\\") for part in parts)
