"""Lines of code that remember where each of their characters came from."""

from __future__ import annotations

import re
from bisect import bisect_right
from typing import NamedTuple

from grammar import limits
from grammar.diagnostics import InvalidSource, Span
from grammar.frozen import frozen

_LINE_BREAK = re.compile("\r\n|[\n\v\f\r\x85\u2028\u2029]")
_COMMENT_START = re.compile(r"//|/\*")
_BLOCK_MARK = re.compile(r"/\*|\*/")


class Edit(NamedTuple):
    """`code[start:end]` stands where the file has `text[source_start:source_end]`."""

    start: int
    end: int
    source_start: int
    source_end: int


@frozen
class Line:
    """`text` is as the user wrote it. `code` has comments blanked and macros expanded."""

    file: str
    number: int
    text: str
    code: str
    edits: tuple[Edit, ...] = ()

    def span(self, start: int, end: int) -> Span:
        """The place in the file of `code[start:end]`."""
        if self.edits:
            start, end = self._source_range(start)[0], self._source_range(end - 1)[1]
        return Span(self.file, self.number, start + 1, max(end - start, 1), self.text)

    def whole(self) -> Span:
        return self.span(len(self.code) - len(self.code.lstrip()), len(self.code.rstrip()))

    def _source_range(self, offset: int) -> tuple[int, int]:
        position = bisect_right(self.edits, offset, key=lambda edit: edit.start)
        if position:
            edit = self.edits[position - 1]
            if offset < edit.end:
                return edit.source_start, edit.source_end
            offset += edit.source_end - edit.end
        return offset, offset + 1


def split_lines(text: str, file: str) -> list[Line]:
    """The lines of a file, with spaces in place of comments. Block comments nest."""
    lines = []
    open_comments: list[Span] = []
    rows = _LINE_BREAK.split(text.removeprefix("\ufeff"), maxsplit=limits.LINES + 1)
    limits.enforce(len(rows) - 1, limits.LINES, "lines in a file", Span(file, 1, 1))
    for number, written in enumerate(rows, 1):
        pieces, position = [], 0
        while mark := (_BLOCK_MARK if open_comments else _COMMENT_START).search(written, position):
            before = written[position : mark.start()]
            pieces.append(" " * len(before) if open_comments else before)
            pieces.append("  ")
            position = len(written) if mark[0] == "//" else mark.end()
            if mark[0] == "/*":
                open_comments.append(Span(file, number, mark.start() + 1, 2, written))
            elif mark[0] == "*/":
                open_comments.pop()
        if not open_comments:
            pieces.append(written[position:])
        lines.append(Line(file, number, written, "".join(pieces).rstrip()))
    if open_comments:
        raise InvalidSource("this comment is never closed", open_comments[0], help="add `*/`")
    return lines
