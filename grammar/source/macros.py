"""Macros and placeholders: their definitions, and their expansion in a line."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from grammar import limits
from grammar.diagnostics import BadInput, InvalidSource, Span
from grammar.frozen import frozen
from grammar.source.lines import Edit, Line

_PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d]\w*)\s*\}\}|\$\{(\w+)\}|\$(\w+)")
_WORD = re.compile(r"\w+")
_USE = re.compile(f"{_PLACEHOLDER.pattern}|{_WORD.pattern}")
_DEFINITION = re.compile(r"([^\W\d]\w*)(?:\(([\w\s,]*)\))?(.*)")
_OPENING = re.compile(r"\s*\(")
_ARGUMENT_MARK = re.compile(r"[(),]")


@frozen
class Macro:
    body: str
    parameters: tuple[str, ...] | None = None


class Macros:
    """The macros in force. Those given by the caller cannot be redefined or removed."""

    def __init__(self, given: Mapping[str, str]) -> None:
        for name in given:
            if not name.isidentifier():
                raise BadInput(f"`{name}` cannot name a macro", help="write -D NAME[=VALUE]")
        self._given = frozenset(given)
        self._macros = {name: Macro(" ".join(body.split())) for name, body in given.items()}
        self._placeholders: set[str] = set()
        self._expansions = 0
        self._characters = 0

    def __contains__(self, name: str) -> bool:
        return name in self._macros

    def define(self, definition: str, span: Span) -> None:
        match = _DEFINITION.fullmatch(definition)
        if not match:
            raise InvalidSource("`#define` needs a name", span, help="write `#define NAME VALUE`")
        name, parameters, body = match.groups()
        if name not in self._given:
            names = None if parameters is None else tuple(_WORD.findall(parameters))
            self._macros[name] = Macro(body.strip(), names)

    def undefine(self, name: str) -> None:
        if name not in self._given:
            self._macros.pop(name, None)

    def reserve_placeholders(self, lines: list[Line]) -> None:
        """Keep a given name as it is where it stands bare, as in `const N = {{N}};`."""
        for line in lines:
            for match in _PLACEHOLDER.finditer(line.code):
                name = match[match.lastindex or 0]
                if name in self._given:
                    self._placeholders.add(name)

    def expand_line(self, line: Line) -> Line:
        if not self._macros and not _PLACEHOLDER.search(line.code):
            return line
        pieces, edits, position, growth = [], [], 0, 0
        for start, end, text in self._replacements(line.code, line, (), in_condition=False):
            pieces += [line.code[position:start], text]
            edits.append(Edit(start + growth, start + growth + len(text), start, end))
            position, growth = end, growth + len(text) - (end - start)
        return replace(line, code="".join(pieces) + line.code[position:], edits=tuple(edits))

    def expand_condition(self, text: str, span: Span) -> str:
        """The text of an `#if`, where an empty macro is true."""
        return self._expand(text, span, (), in_condition=True)

    def _expand(self, text: str, span: Span, active: tuple[str, ...], in_condition: bool) -> str:
        limits.enforce(len(active), limits.MACRO_DEPTH, "macros inside one another", span)
        self._expansions += 1
        limits.enforce(self._expansions, limits.MACRO_EXPANSIONS, "macro expansions", span)
        self._count_characters(len(text), span)
        pieces, position = [], 0
        for start, end, replacement in self._replacements(text, span, active, in_condition):
            pieces += [text[position:start], replacement]
            position = end
        return "".join(pieces) + text[position:]

    def _count_characters(self, count: int, span: Span) -> None:
        self._characters += count
        limits.enforce(self._characters, limits.MACRO_CHARACTERS, "characters from macros", span)

    def _replacements(
        self, text: str, place: Line | Span, active: tuple[str, ...], in_condition: bool
    ) -> Iterator[tuple[int, int, str]]:
        """Each range of `text` that is a use of a macro, with its expansion."""
        end = 0
        while use := _USE.search(text, end):
            name, end = use[use.lastindex or 0], use.end()
            macro = self._macros.get(name)
            is_bare = use.lastindex is None
            is_reserved = name in self._placeholders and not in_condition
            if is_bare and (macro is None or name in active or is_reserved):
                continue
            span = place.span(use.start(), end) if isinstance(place, Line) else place
            if macro is None:
                raise BadInput(
                    f"the placeholder `{use[0]}` has no value", span, help=f"pass -D {name}=VALUE"
                )
            body = macro.body or ("1" if in_condition else "")
            if macro.parameters is not None:
                opening = _OPENING.match(text, end)
                if not opening:
                    continue
                arguments, end = _split_arguments(text, opening.end(), span)
                # The empty name makes nested arguments count towards the depth.
                values = [self._expand(one, span, (*active, ""), in_condition) for one in arguments]
                body = self._substitute(name, macro, values, span)
            yield use.start(), end, self._expand(body, span, (*active, name), in_condition)

    def _substitute(self, name: str, macro: Macro, arguments: list[str], span: Span) -> str:
        parameters = macro.parameters or ()
        if len(arguments) != len(parameters):
            raise InvalidSource(
                f"the macro `{name}` takes {len(parameters)} arguments, not {len(arguments)}", span
            )
        values = dict(zip(parameters, arguments, strict=True))
        self._count_characters(len(macro.body), span)

        def value_of(word: re.Match[str]) -> str:
            self._count_characters(len(values.get(word[0], "")), span)
            return values.get(word[0], word[0])

        return "".join(part.strip() for part in _WORD.sub(value_of, macro.body).split("##"))


def _split_arguments(text: str, start: int, span: Span) -> tuple[list[str], int]:
    """The arguments that begin at `start`, and the position after their `)`."""
    arguments, depth = [], 0
    for mark in _ARGUMENT_MARK.finditer(text, start):
        if depth == 0 and mark[0] != "(":
            arguments.append(text[start : mark.start()].strip())
            start = mark.end()
            if mark[0] == ")":
                return ([] if arguments == [""] else arguments), start
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
    raise InvalidSource("a macro's arguments must end on the line where they begin", span)
