"""The three reasons for which a rewrite is allowed."""

from __future__ import annotations

from dataclasses import dataclass

from grammar.frozen import frozen


@frozen
class Exact:
    """Both sides give the same values for all inputs, but for the sign of a zero."""


@frozen
class ToRounding:
    """For all inputs the new form is as accurate as the old, as with a reordered sum."""


@dataclass(frozen=True, slots=True, init=False)
class Provided:
    """Holds to rounding where the functions named in `conditions` prove that it does."""

    conditions: tuple[str, ...]

    def __init__(self, *conditions: str) -> None:
        object.__setattr__(self, "conditions", conditions)


Justification = Exact | ToRounding | Provided
EXACT, TO_ROUNDING = Exact(), ToRounding()
