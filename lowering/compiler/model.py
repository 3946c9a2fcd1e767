"""A compiled model, with all that was learnt on the way."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.compiler.other_sizes import Resizable
from lowering.compiler.program import Lowered, Program
from lowering.graph.ir import Graph
from lowering.graph.releases import oldest_runtime
from lowering.launch.assume.guess import Assumption
from lowering.launch.files.reading import parse_json
from lowering.launch.pipeline import DEFAULT_SIGNATURE
from lowering.launch.values import spell
from lowering.misses import Miss
from lowering.version import VERSION

if TYPE_CHECKING:
    from lowering.devices.placement import Placement
    from lowering.fuse.lengths import PortNeeds
    from lowering.quantize.accuracy import Accuracy
    from lowering.quantize.plan_file import Entries
    from lowering.verify.results import Verification

METADATA_KEY = "nxpu"
METADATA_VERSION = 1
MOST_RECORDED_STEPS = 16

Bounds = Mapping[str, int]
"""The largest value of each dynamic input. Its least is 0."""


@frozen
class Signature:
    """One pipeline, compiled. `program` has its kernels and formulas; `graph` is as written."""

    program: Program
    graph: Graph
    classified_as: str
    misses: tuple[Miss, ...]
    resizable: Resizable | None = None
    verification: Verification | None = None
    placement: Placement | None = None
    accuracy: Accuracy | None = None
    precision_plan: Entries | None = None  # each op's types, if they are mixed
    recording: str | None = None  # how well it matches the runs that were recorded
    needs: PortNeeds | None = None  # once `graph` takes the pipeline's length

    @property
    def name(self) -> str:
        return self.program.pipeline.name

    @property
    def entry_points(self) -> list[str]:
        return [step.dispatch.entry.name for step in self.program.steps.values()]

    @property
    def bounds(self) -> Bounds:
        length = self.program.pipeline.length
        return ({length.name: length.limit} if length and self.needs else {}) | {
            field.name: field.maximum
            for step in self.program.steps.values()
            for field in step.lifted.step.parameters
            if field.maximum is not None and field.name in self.graph.inputs
        }

    @property
    def assumptions(self) -> list[Assumption]:
        return list(self.program.guess.assumptions.values()) if self.program.guess else []


@frozen
class Model:
    data: bytes
    signatures: tuple[Signature, ...]


def metadata(signatures: Sequence[Signature]) -> dict[str, bytes]:
    """What the model was made from. It has no path or time, so that builds repeat."""
    programs = [signature.program for signature in signatures]
    steps = [step for program in programs for step in program.steps.values()]
    digests = dict.fromkeys(step.dispatch.kernel.module.digest for step in steps)
    values = [_values(step) for step in steps]
    bounds = {signature.name: signature.bounds for signature in signatures if signature.bounds}
    record = {
        "source_sha256": _hash("".join(digests)) if len(digests) != 1 else next(iter(digests)),
        # A network's values would take more room than a microcontroller can spare.
        **({"values": values} if len(values) <= MOST_RECORDED_STEPS else {}),
        "values_sha256": _hash(json.dumps(values)),
        **({"bounds": bounds} if bounds else {}),
    }
    return _entry(record) | _oldest_runtime([signature.graph for signature in signatures])


def partition_metadata(graph: Graph, bounds: Bounds) -> dict[str, bytes]:
    """A part of a split model records only the bounds of its own inputs."""
    own = {name: most for name, most in bounds.items() if name in graph.inputs}
    return (_entry({"bounds": {DEFAULT_SIGNATURE: own}}) if own else {}) | _oldest_runtime([graph])


def _oldest_runtime(graphs: Sequence[Graph]) -> dict[str, bytes]:
    """As LiteRT's converter writes it: text, in a field of fixed length."""
    text = ".".join(map(str, oldest_runtime(graphs)))
    return {"min_runtime_version": text.encode().ljust(16, b"\0")}


def _entry(facts: Mapping[str, object]) -> dict[str, bytes]:
    record = {"schema_version": METADATA_VERSION, "compiler": f"nxpu {VERSION}", **facts}
    return {METADATA_KEY: json.dumps(record, separators=(",", ":")).encode()}


def recorded_bounds(found: Mapping[str, bytes], signature: str) -> Bounds:
    """The bounds that the metadata `found` in a file gives one signature."""
    try:
        record = parse_json(found[METADATA_KEY].decode(), "the model's metadata")
        return {name: int(most) for name, most in record["bounds"][signature].items()}
    except (BadInput, AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return {}


def recorded_entries(found: Mapping[str, bytes]) -> list[str]:
    """The entry points that the metadata `found` in a file names. Another tool's names none."""
    try:
        record = parse_json(found[METADATA_KEY].decode(), "the model's metadata")
        return [str(step["entry"]) for step in record["values"]]
    except (BadInput, KeyError, TypeError, ValueError):
        return []


def _values(lowered: Lowered) -> Mapping[str, object]:
    step = lowered.lifted.step
    record = {
        "entry": step.entry.name,
        "dispatch": step.dispatch,
        "params": {field.path: spell(field.values) for field in step.parameters if field.values},
        "overrides": {o.name: spell((value,)) for o, value in lowered.lifted.overrides.items()},
    }
    return {key: value for key, value in record.items() if value}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
