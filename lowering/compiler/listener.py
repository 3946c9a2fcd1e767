"""How a compile tells its caller what it has found, and how far it is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from grammar.diagnostics import Diagnostic
from lowering.launch.pipeline import Command, placed


class Listener(Protocol):
    def show(self, diagnostic: Diagnostic) -> None: ...

    def progress(self, activity: str, done: int, total: int) -> None: ...


def tell(listener: Listener, diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        listener.show(diagnostic)


class Collector:
    """Keeps diagnostics, and shows nothing."""

    def __init__(self) -> None:
        self.seen: list[Diagnostic] = []

    def show(self, diagnostic: Diagnostic) -> None:
        self.seen.append(diagnostic)

    def progress(self, activity: str, done: int, total: int) -> None:
        pass


class Once:
    """Shows each diagnostic for the first command that has it, however many run the same kernel."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._told: set[Diagnostic] = set()

    def __call__(self, diagnostic: Diagnostic, command: Command) -> None:
        if diagnostic not in self._told:
            self._told.add(diagnostic)
            self._listener.show(placed(diagnostic, command))
