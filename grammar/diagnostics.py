"""Places in the user's files, and what is said about them. Errors are data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Level = Literal["error", "warning", "info"]


@dataclass(frozen=True, slots=True, order=True)
class Span:
    """`length` characters from a 1-based position. `text` is that whole line of the file."""

    file: str
    line: int
    column: int
    length: int = 1
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """A message at `span`, with further `labels` on related places and what to do next."""

    level: Level
    message: str
    span: Span | None = None
    labels: tuple[tuple[Span, str], ...] = ()
    help: str = ""

    def as_json(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "message": self.message,
            **_place(self.span),
            "labels": [{"message": text, **_place(span)} for span, text in self.labels],
            "help": self.help,
        }


def _place(span: Span | None) -> dict[str, Any]:
    return {key: getattr(span, key, None) for key in ("file", "line", "column")}


class CompileError(Exception):
    """Any reason to stop that the user should read as a message, not as a traceback."""

    def __init__(
        self,
        message: str,
        span: Span | None = None,
        *,
        labels: Iterable[tuple[Span, str]] = (),
        help: str = "",
    ) -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic("error", message, span, tuple(labels), help)

    def __str__(self) -> str:
        """A caller that adds context replaces `diagnostic`, and this follows."""
        return self.diagnostic.message


class InvalidSource(CompileError):
    """The text is not valid WGSL."""


class Unsupported(CompileError):
    """Valid WGSL that nxpu cannot compile, or input past a stated limit."""


class UndefinedResult(CompileError):
    """The kernel has no defined result: a data race, or a value from out of bounds."""


class BadInput(CompileError):
    """An option, or a file other than a kernel, is wrong."""


class CompilerBug(CompileError):
    """nxpu caught a mistake of its own."""
