"""Runs the files that `--split` wrote."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from grammar.diagnostics import BadInput
from lowering.devices.advice import never_checked
from lowering.devices.plan import parse_plan, unchecked_devices
from lowering.emit import DEFAULT_SIGNATURE
from lowering.launch.files.reading import read_bytes
from lowering.launch.names import quoted
from lowering.launch.tables import Table
from lowering.runtimes.interpreter import InterpreterError, Port, Session, Signature

Arrays = Mapping[str, np.ndarray]


class PlanSession:
    """Like an interpreter's `Session`, for a plan. Every partition runs on this machine's CPU.

    Only one partition is loaded at a time, since a plan may have thousands.
    """

    def __init__(self, path: Path, **options: Any) -> None:
        table = Table.of_json(path)
        self._path, self._options, self._plan = path, options, parse_plan(table)
        self._models = [read_bytes(path.parent / step.model) for step in self._plan.steps]
        self.diagnostics = tuple(map(never_checked, unchecked_devices(table)))
        bounds = table.table("bounds")
        self.bounds: Mapping[str, int] = {
            key: bounds.integer(key, 0, (1 << 32) - 1) for key in bounds.items
        }
        ports = self._ports()
        inputs, outputs = (
            {key: ports[name] for key, name in side.items()}
            for side in (self._plan.inputs, self._plan.outputs)
        )
        self.signatures = {DEFAULT_SIGNATURE: Signature(inputs, outputs)}

    def __enter__(self) -> PlanSession:
        return self

    def __exit__(self, *_: object) -> None:
        """No partition stays loaded, so there is nothing to close."""

    def signature(self, key: str | None = None) -> Signature:
        if key not in (None, DEFAULT_SIGNATURE):
            raise BadInput(f"{self._path} has no signature '{key}', only '{DEFAULT_SIGNATURE}'")
        return self.signatures[DEFAULT_SIGNATURE]

    def run(self, feeds: Arrays, signature: str | None = None) -> dict[str, np.ndarray]:
        return self._invoke(feeds, signature, 0)[0]

    def time(self, feeds: Arrays, repeat: int, signature: str | None = None) -> list[float]:
        """The seconds that all partitions take together, in each of `repeat` runs."""
        return self._invoke(feeds, signature, repeat)[1].tolist()

    def _invoke(
        self, feeds: Arrays, signature: str | None, repeat: int
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        if set(feeds) != set(wanted := self.signature(signature).inputs):
            raise BadInput(f"the plan takes {quoted(wanted)}, but was given {quoted(feeds)}")
        seconds = np.zeros(repeat)
        values = {tensor: feeds[key] for key, tensor in self._plan.inputs.items()}
        for step, model in zip(self._plan.steps, self._models, strict=True):
            given = {name: values[name] for name in step.inputs}
            with Session(model, **self._options) as session:
                seconds += session.time(given, repeat) if repeat else 0
                values |= session.run(given)
        return {key: values[tensor] for key, tensor in self._plan.outputs.items()}, seconds

    def _ports(self) -> dict[str, Port]:
        """Each tensor's port. Refuses models that are not those that the plan was written with."""
        ports: dict[str, Port] = {}
        for step, model in zip(self._plan.steps, self._models, strict=True):
            try:
                with Session(model, **self._options) as session:
                    found = session.signature()
            except InterpreterError as error:
                raise BadInput(f"{self._path}: {step.model}: {error}") from None
            if (set(found.inputs), set(found.outputs)) != (set(step.inputs), set(step.outputs)):
                raise BadInput(
                    f"{self._path}: {step.model} has other inputs or outputs than listed"
                )
            for name, port in (*found.inputs.items(), *found.outputs.items()):
                if replace(ports.setdefault(name, port), signature=port.signature) != port:
                    raise BadInput(f"{self._path}: {step.model} has another type for `{name}`")
        return ports
