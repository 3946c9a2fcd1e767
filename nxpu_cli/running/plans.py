"""Writes and runs the files of `--split`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from grammar.diagnostics import BadInput
from lowering.devices.advice import never_checked
from lowering.devices.placement import Placement
from lowering.devices.plan import parse_plan, split, unchecked_devices
from lowering.devices.records import json_table
from lowering.emit import DEFAULT_SIGNATURE, serialize
from lowering.launch.names import quoted
from lowering.verify.interpreter import InterpreterError, Port, Session, Signature
from nxpu_cli.files import read_bytes, read_text

Arrays = Mapping[str, np.ndarray]


def plan_files(
    placement: Placement, stem: str = "output", plan_name: str = "plan.json"
) -> dict[str, bytes]:
    """The model of each partition and the plan, by file name."""
    plan, graphs = split(placement, stem)
    models = {name: serialize(graph) for name, graph in graphs.items()}
    return {**models, plan_name: f"{json.dumps(plan, indent=2)}\n".encode()}


class PlanSession:
    """Like an interpreter's `Session`, for a plan. Every partition runs on this machine's CPU.

    Only one partition is loaded at a time, since a plan may have thousands.
    """

    def __init__(self, path: Path, **options: Any) -> None:
        table = json_table(read_text(path), str(path))
        self._path, self._options, self._plan = path, options, parse_plan(table)
        self._models = [read_bytes(path.parent / step.model) for step in self._plan.steps]
        self.diagnostics = tuple(map(never_checked, unchecked_devices(table)))
        ports = self._ports()
        inputs, outputs = (
            {key: ports[name] for key, name in side.items()}
            for side in (self._plan.inputs, self._plan.outputs)
        )
        self.signatures = {DEFAULT_SIGNATURE: Signature(inputs, outputs)}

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

        def run_step(position: int, arrays: Arrays) -> Arrays:
            with Session(self._models[position], **self._options) as session:
                if repeat:
                    np.add(seconds, session.time(arrays, repeat), out=seconds)
                return session.run(arrays)

        return self._plan.run(feeds, run_step), seconds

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


def open_plan(path: Path, **options: Any) -> AbstractContextManager[PlanSession]:
    """`options` are those of `Session`, and so is the use in a `with` statement."""
    return nullcontext(PlanSession(path, **options))
