"""Diagnostics and progress on standard error: as text, JSON lines, or GitHub annotations."""

from __future__ import annotations

import json
import sys
import time
import unicodedata

import click

from grammar.diagnostics import CompileError, Diagnostic, Span

FORMATS = ("text", "json", "github")
COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}
WIDEST_EXCERPT = 160
QUIET_SECONDS = 1.0


class Console:
    """`verbosity` is -1 for errors only. Every diagnostic is kept in `seen`, shown or not."""

    def __init__(self, format: str = "text", verbosity: int = 0) -> None:
        self.format = format
        self.verbosity = verbosity
        self.seen: list[Diagnostic] = []
        self._started = time.monotonic()
        self._has_progress_line = False

    def show(self, diagnostic: Diagnostic) -> None:
        self.seen.append(diagnostic)
        if self.verbosity < 0 and diagnostic.level != "error":
            return
        self.clear()
        if self.format == "json":
            click.echo(json.dumps(diagnostic.as_json()), err=True)
        else:
            click.echo((as_github if self.format == "github" else as_text)(diagnostic), err=True)

    def info(self, message: str) -> None:
        self.show(Diagnostic("info", message))

    def progress(self, activity: str, done: int, total: int) -> None:
        """One line that rewrites itself, on a terminal, once the work has proved long."""
        is_watched = self.format == "text" and self.verbosity >= 0 and sys.stderr.isatty()
        if is_watched and time.monotonic() - self._started > QUIET_SECONDS:
            count = f" {done}/{total}" if total > 1 else ""
            click.echo(f"\r\x1b[K{activity}{count}", err=True, nl=False)
            self._has_progress_line = True

    def clear(self) -> None:
        if self._has_progress_line:
            click.echo("\r\x1b[K", err=True, nl=False)
            self._has_progress_line = False


def explain(error: BaseException) -> Diagnostic:
    """What to tell the user about an exception."""
    if isinstance(error, CompileError):
        return error.diagnostic
    if isinstance(error, KeyboardInterrupt):
        return Diagnostic("error", "interrupted")
    if isinstance(error, MemoryError):
        return Diagnostic("error", "out of memory", help="check the sizes that were given")
    if isinstance(error, OSError):
        return Diagnostic("error", str(error))
    message = f"compiler bug: unexpected {type(error).__name__}: {error}"
    return Diagnostic("error", message, help="please report it, with the output of -vv")


def as_text(diagnostic: Diagnostic) -> str:
    span, level = diagnostic.span, diagnostic.level
    place = f"{_printable(str(span))}: " if span else ""
    heading = click.style(f"{level}:", fg=COLOURS[level], bold=True)
    lines = [f"{place}{heading} {_printable(diagnostic.message)}"]
    if span and level != "info":
        lines += _excerpt(span)
    for related, label in diagnostic.labels:
        lines.append(_printable(f"{related}: note: {label}"))
        if related != span:
            lines += _excerpt(related)
    if diagnostic.help:
        lines.append(f"  help: {_printable(diagnostic.help)}")
    return "\n".join(lines)


def _excerpt(span: Span) -> list[str]:
    """The source line with carets under the span. A long line is cut around it."""
    if not span.text.strip():
        return []
    start = max(span.column - 1, 0)
    cut = max(start - WIDEST_EXCERPT // 2, 0) if len(span.text) > WIDEST_EXCERPT else 0
    text = _printable(span.text[cut : cut + WIDEST_EXCERPT].rstrip())
    before, marked = text[: start - cut], text[start - cut :][: span.length]
    indent = _width(before.expandtabs(4))
    gutter = f"{span.line:>4}"
    return [
        f"{gutter} | {text.expandtabs(4)}",
        f"{' ' * len(gutter)} | {' ' * indent}{'^' * max(_width(marked), 1)}",
    ]


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(bool(unicodedata.combining(character)) for character in text)


def _printable(text: str) -> str:
    """Control characters from a user's file must not drive the terminal."""
    return "".join(
        "?" if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t" else c for c in text
    )


def as_github(diagnostic: Diagnostic) -> str:
    """A workflow command, which GitHub Actions shows beside the source line."""
    command: str = "notice" if diagnostic.level == "info" else diagnostic.level
    lines = [diagnostic.message, *(f"{span}: {text}" for span, text in diagnostic.labels)]
    if diagnostic.help:
        lines.append(f"help: {diagnostic.help}")
    if span := diagnostic.span:
        file = _escaped(span.file).replace(":", "%3A").replace(",", "%2C")
        end = span.column + span.length
        command += f" file={file},line={span.line},col={span.column},endColumn={end}"
    return f"::{command}::" + _escaped("\n".join(lines))


def _escaped(text: str) -> str:
    return _printable(text).replace("%", "%25").replace("\n", "%0A")
