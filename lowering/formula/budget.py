"""A limit on the work of a compile. It counts steps, not time, so every machine decides alike."""

from __future__ import annotations

from grammar.diagnostics import Span, Unsupported

MOST_STEPS = 600_000


class TooMuchWork(Unsupported):
    def __init__(self, span: Span | None, steps: int) -> None:
        message = f"unrecognized pattern: the kernel's formula takes over {steps:,} steps to find"
        super().__init__(message, span, help="use loops with plain counters, or split the kernel")


class Budget:
    """A step is a statement run or a term simplified. Each is also charged to `whole`."""

    def __init__(self, steps: int = MOST_STEPS, whole: Budget | None = None) -> None:
        self.left, self._steps, self._whole = steps, steps, whole

    def spend(self, span: Span | None, steps: int = 1) -> None:
        if self._whole:
            self._whole.spend(span, steps)
        self.left -= steps
        if self.left < 0:
            raise TooMuchWork(span, self._steps)
