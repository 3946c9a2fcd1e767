"""Matches the values that were given to the fields, overrides and buffers of each dispatch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from grammar.diagnostics import BadInput, Unsupported
from grammar.ir import Variable
from grammar.types import Scalar, scalar_types, size_of
from lowering.launch.parameters import (
    decoded,
    holds_parameters,
    matching,
    override_values,
    with_value,
)
from lowering.launch.pipeline import MAX_BUFFER_BYTES, Dispatch, Pipeline
from lowering.launch.step import Draft, Parameter
from lowering.launch.weights import buffer_bytes

_MOST_SIZE_TABLE_BYTES = 512


class Drafts:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._drafts: dict[Dispatch, Draft] = {}
        self._weights: dict[str, np.ndarray] = {}
        self.weight_shapes: dict[str, tuple[int, ...]] = {}  # of those that have been read

    def with_dynamic(self, bounds: Mapping[str, int]) -> Drafts:
        drafts = Drafts(replace(self.pipeline, dynamic={**self.pipeline.dynamic, **bounds}))
        drafts._weights, drafts.weight_shapes = self._weights, self.weight_shapes
        return drafts

    @cached_property
    def scalars(self) -> dict[str, list[Scalar]]:
        """The types that kernels read and write in each buffer."""
        scalars: dict[str, list[Scalar]] = {}
        for dispatch in self.pipeline.dispatches:
            for variable in dispatch.entry.resources:
                known = scalars.setdefault(dispatch.binding(variable.name).buffer, [])
                known += [scalar for scalar in scalar_types(variable.type) if scalar not in known]
        return scalars

    @cached_property
    def changing(self) -> set[str]:
        """The buffers that some command may write."""
        names = set()
        for command in self.pipeline.commands:
            if isinstance(command, Dispatch):
                writable = (
                    v for v in command.entry.resources if v.space == "storage" and v.writable
                )
                names |= {command.binding(variable.name).buffer for variable in writable}
            else:
                names.add(command.bindings()[-1].buffer)
        return names

    def weight(self, buffer: str) -> np.ndarray:
        if buffer not in self._weights:
            stored = self.pipeline.weights[buffer]
            values = stored.values()
            stored = replace(stored, values=lambda: values)  # a compressed one is read once
            self.weight_shapes[buffer] = values.shape
            self._weights[buffer] = buffer_bytes(buffer, stored, self.scalars.get(buffer, []))
        return self._weights[buffer]

    def declared_bytes(self, buffer: str) -> int | None:
        """The size that a buffer's shape gives it. A shape counts the first type bound to it."""
        if buffer in self.pipeline.textures:
            return self.pipeline.textures[buffer].size
        if buffer not in self.pipeline.shapes:
            return None
        scalars = self.scalars.get(buffer)
        size = math.prod(self.pipeline.shapes[buffer]) * (size_of(scalars[0]) if scalars else 4)
        if size > MAX_BUFFER_BYTES:
            raise Unsupported(
                f"`{buffer}` would be {size:,} bytes; the limit is {MAX_BUFFER_BYTES:,}"
            )
        return size

    def of(self, dispatch: Dispatch) -> Draft:
        if dispatch not in self._drafts:
            parameters = tuple(self._parameters(dispatch))
            overrides = override_values(dispatch.overrides, dispatch.kernel.module.overrides)
            sizes = {v.name: self._size(dispatch, v) for v in dispatch.entry.resources}
            self._drafts[dispatch] = Draft(
                dispatch.entry,
                parameters,
                overrides,
                dispatch.workgroups,
                {name: size for name, size in sizes.items() if size is not None},
                self.pipeline.subgroup_size,
                self.pipeline.assume_finite,
                dict(self._size_tables(dispatch)),
            )
        return self._drafts[dispatch]

    def _size_tables(self, dispatch: Dispatch) -> Iterator[tuple[str, bytes]]:
        for variable in dispatch.entry.resources:
            binding = dispatch.binding(variable.name)
            is_constant = (
                binding.buffer in self.pipeline.weights and binding.buffer not in self.changing
            )
            has_integers = not all(scalar.is_float for scalar in scalar_types(variable.type))
            if is_constant and has_integers and variable.space == "storage":
                contents = self.weight(binding.buffer)[binding.offset :][: binding.size]
                if contents.size <= _MOST_SIZE_TABLE_BYTES:
                    yield variable.name, contents.tobytes()

    def _size(self, dispatch: Dispatch, variable: Variable) -> int | None:
        binding = dispatch.binding(variable.name)
        whole = self.declared_bytes(binding.buffer)
        if whole is None:
            return binding.size
        if binding.offset + (binding.size or 1) > whole:
            raise BadInput(
                f"`{variable.name}` is bound past the end of `{binding.buffer}`, "
                f"whose shape makes it {whole} bytes"
            )
        return binding.size or whole - binding.offset

    def _parameters(self, dispatch: Dispatch) -> Iterator[Parameter]:
        for variable in dispatch.entry.resources:
            fields = [field for field in dispatch.kernel.fields if field.variable is variable]
            if self._is_read_by_fields(dispatch, variable, fields):
                for field in fields:
                    yield from self._valued(dispatch, field)

    def _is_read_by_fields(
        self, dispatch: Dispatch, variable: Variable, fields: list[Parameter]
    ) -> bool:
        if any(matching(field, dispatch.params) for field in fields):
            return True
        buffer = dispatch.binding(variable.name).buffer
        if buffer in self.changing:
            return False
        if buffer in self.pipeline.weights:
            return holds_parameters(variable)
        is_buffer = variable.name in dispatch.bind or buffer in self.pipeline.shapes
        return holds_parameters(variable) and not is_buffer

    def _valued(self, dispatch: Dispatch, field: Parameter) -> list[Parameter]:
        dynamic, binding = self.pipeline.dynamic, dispatch.binding(field.variable.name)
        given, varying = matching(field, dispatch.params), matching(field, dynamic)
        if given and varying and not self.pipeline.manifest:
            raise BadInput(f"`{field.path}` is given by both --param and --dynamic")
        if given:
            value = dispatch.params[given]
            names = [item for item in value if isinstance(item, str)]
            if names and not self.pipeline.manifest and names[0] not in dynamic:
                raise BadInput(f"`{field.path}`: `{names[0]}` is not a number")
            return with_value(field, value, dynamic)
        if varying:
            return with_value(field, (varying,), dynamic)
        if binding.buffer in self.pipeline.weights:
            data = self.weight(binding.buffer)[binding.offset :][: size_of(field.variable.type)]
            return [decoded(field, data.tobytes())]
        is_taken = field.name in self.scalars and field.name != field.variable.name
        return [replace(field, name=field.path) if is_taken else field]
