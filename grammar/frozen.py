"""Immutable dataclasses that are quick to define: a compile imports some three hundred.

`dataclass(frozen=True)` generates and compiles six methods for each class. These generate only
`__init__`, and mypy is what keeps the fields from being assigned.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def frozen_by_identity(cls: type[T]) -> type[T]:
    """An instance equals only itself."""
    made: Any = cls
    made.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` prints its signature to make one
    if "__repr__" not in vars(cls):
        made.__repr__ = _shown
    return dataclass(eq=False, repr=False)(cls)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """An instance equals any of its class with equal fields."""
    made: Any = frozen_by_identity(cls)
    names = [each.name for each in fields(made) if each.compare]
    # Always a tuple, in which a NaN or an array equals itself.
    key = attrgetter(*(names * 2 if len(names) == 1 else names)) if names else lambda _: ()
    made.__eq__ = lambda self, other: type(other) is type(self) and key(self) == key(other)
    made.__hash__ = lambda self: hash(key(self))
    return cls


def _shown(self: Any) -> str:
    parts = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(parts)})"
