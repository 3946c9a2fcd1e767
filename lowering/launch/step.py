"""One dispatch, with everything that its host program would supply."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import field
from functools import cached_property

from grammar.frozen import frozen, frozen_by_identity
from grammar.ir import EntryPoint, Override, Variable
from grammar.types import Scalar

DEFAULT_SUBGROUP_SIZE = 32


@frozen
class Parameter:
    """A scalar, or a vector, matrix or array of them, in a uniform or a small storage struct.

    Without `values` it is open: a model input called `name`, with one element for each offset.
    An open parameter with a `maximum` is dynamic: it may shape indices, and is 0 to `maximum`.
    """

    name: str
    path: str
    variable: Variable
    scalar: Scalar
    offsets: tuple[int, ...]
    values: tuple[int | float, ...] | None = None
    maximum: int | None = None


@frozen_by_identity
class Draft:
    """A dispatch with the values that were given. `sizes` are in bytes, by variable name.

    Dispatches that are alike in all but their buffers have equal drafts.
    """

    entry: EntryPoint
    parameters: tuple[Parameter, ...]
    overrides: Mapping[Override, bool | int | float]
    workgroups: tuple[int, int, int] | None
    sizes: Mapping[str, int]
    subgroup_size: int | None
    assume_finite: bool = False
    size_tables: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def _key(self) -> Hashable:
        fields = tuple((p.name, p.path, p.offsets, p.maximum) for p in self.parameters)
        # Values are spelled out because 0.0 == -0.0.
        values = repr([[p.values for p in self.parameters], list(self.overrides.values())])
        launch = self.workgroups, self.subgroup_size, self.assume_finite, *self.size_tables.items()
        return self.entry, fields, tuple(self.overrides), values, launch, *self.sizes.items()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Draft) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@frozen
class Step:
    """A specialized entry point and its launch.

    A resource that has `parameters` is read through them; any other is a buffer, known by its
    variable's name. `sizes` has the bytes of each buffer whose size was given or assumed.
    `subgroup_size` is None where the user named none, so the result must not depend on it.
    `assume_finite` is the user's promise that every input is finite and of ordinary size.
    `size_tables` has the contents of each small constant buffer of integers, as of shapes.
    """

    entry: EntryPoint
    dispatch: tuple[int, int, int]
    parameters: tuple[Parameter, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    subgroup_size: int | None = None
    assume_finite: bool = False
    size_tables: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def open_fields(self) -> list[str]:
        return [field.name for field in self.parameters if field.values is None]
