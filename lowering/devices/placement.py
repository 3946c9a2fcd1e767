"""Each op goes to the first device that can take it and is available."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from grammar.frozen import frozen
from lowering.devices.costs import route
from lowering.devices.op_context import OpContext, Survey
from lowering.devices.partition import Partition, partition
from lowering.devices.profile import Decline, Profile
from lowering.devices.targets import Targets
from lowering.graph.arrays import byte_size
from lowering.graph.ir import Graph, Op, Tensor

UNAVAILABLE = Decline("unavailable", "it is unavailable", fix="leave out `--unavailable`")

Measured = Mapping[tuple[str, Op], Decline | None]
"""What a device, by name, really did with an op, where its profile says otherwise."""
_UNMEASURED: Measured = {}


@frozen
class Assignment:
    """`declined` has the reason of each device before `device`, which is None if all declined."""

    context: OpContext
    device: Profile | None
    declined: Mapping[str, Decline]

    @property
    def fallback(self) -> bool:
        """Whether a device that could have taken the op was skipped as unavailable."""
        return self.device is not None and UNAVAILABLE in self.declined.values()

    @property
    def on_npu(self) -> bool:
        return self.device is not None and self.device.kind == "npu"


@frozen
class Transfer:
    """`tensor` moves before the partition at position `before`, the first there to read it."""

    tensor: Tensor
    source: str
    target: str
    before: int
    bytes: int
    path: str
    estimated_us: float


@frozen
class Verdict:
    """What a device's own `tool` did with the model. If it is only `predicted`, `reason` says why.

    A model that was `run` gave the right values. `mispredicted` ops went against the profile.
    """

    status: Literal["run", "loaded", "compiled", "predicted"]
    tool: str = ""
    reason: str = ""
    mispredicted: int = 0
    figures: Mapping[str, int] = field(default_factory=dict)


@frozen
class Loss:
    """What f16 does to a tensor. The ratio of signal to noise leaves out the `wrong` share."""

    wrong: float
    decibels: float
    overflows: bool


@frozen
class Placement:
    """One assignment for each op of `graph`. If one has no device, there are no partitions."""

    graph: Graph
    targets: Targets
    assignments: tuple[Assignment, ...]
    partitions: tuple[Partition, ...] = ()
    transfers: tuple[Transfer, ...] = ()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    half_losses: Mapping[str, Loss] = field(default_factory=dict)

    @property
    def faulty(self) -> list[Assignment]:
        """The ops that would spoil the whole model for a device that is given it."""
        exposed = [] if self.targets.split else [p.name for p in self.targets.available()]
        return [
            assignment
            for assignment in self.assignments
            if any(d.fatal and name in exposed for name, d in assignment.declined.items())
        ]

    @property
    def failed(self) -> list[Assignment]:
        """The ops that no device takes, or that miss an NPU which is required."""
        required = self.targets.require_npu
        return [a for a in self.assignments if a.device is None or (required and not a.on_npu)]


def assign(context: OpContext, targets: Targets, measured: Measured = _UNMEASURED) -> Assignment:
    declined: dict[str, Decline] = {}
    for profile in targets.profiles:
        decline = measured.get((profile.name, context.op), profile.decline(context))
        if decline is None and profile.name in targets.unavailable:
            decline = UNAVAILABLE
        if decline is None:
            return Assignment(context, profile, declined)
        declined[profile.name] = decline
    return Assignment(context, None, declined)


def place(graph: Graph, targets: Targets, measured: Measured = _UNMEASURED) -> Placement:
    survey = Survey(graph.ops)
    assignments = tuple(assign(survey.visit(op), targets, measured) for op in graph.ops)
    if any(profile.folds_shapes for profile in targets.profiles):
        assignments = _fold_shapes(graph, assignments)
    devices = [assignment.device.name for assignment in assignments if assignment.device]
    if len(devices) < len(assignments):
        return Placement(graph, targets, assignments)
    partitions = partition(graph.ops, devices)
    return Placement(
        graph, targets, assignments, partitions, _transfers(graph, partitions, targets)
    )


def _fold_shapes(graph: Graph, assignments: tuple[Assignment, ...]) -> tuple[Assignment, ...]:
    """Ops that only work out a RESHAPE's shape go with it, if its device's compiler drops them."""
    # For each tensor, the device on which each of its uses would vanish, or None if it stays.
    uses: dict[Tensor, dict[str | None, Assignment | None]] = defaultdict(dict)
    for tensor in graph.outputs.values():
        uses[tensor][None] = None
    folded = []
    for assignment in reversed(assignments):
        op = assignment.context.op
        readers = {name: user for tensor in op.outputs for name, user in uses[tensor].items()}
        user = next(iter(readers.values())) if len(readers) == 1 else None
        if user is not None:
            assignment = Assignment(assignment.context, user.device, user.declined)
        device = assignment.device
        for position, operand in enumerate(op.inputs):
            vanishes = user is not None or (op.kind, position) == ("RESHAPE", 1)
            if operand is not None and vanishes and device is not None and device.folds_shapes:
                uses[operand][device.name] = assignment
            elif operand is not None:
                uses[operand][None] = None
        folded.append(assignment)
    return tuple(reversed(folded))


def _transfers(
    graph: Graph, partitions: tuple[Partition, ...], targets: Targets
) -> tuple[Transfer, ...]:
    profiles = {profile.name: profile for profile in targets.profiles}
    home: dict[Tensor, str] = {}
    transfers: dict[tuple[Tensor, str], Transfer] = {}
    for position, part in enumerate(partitions):
        target = part.device
        for op in (graph.ops[index] for index in part.ops):
            for tensor in filter(None, op.inputs):
                source = home.get(tensor, target)
                if source != target and (tensor, target) not in transfers:
                    size = byte_size(tensor)
                    path, cost = route(size, profiles[source], profiles[target], targets.host)
                    transfer = Transfer(tensor, source, target, position, size, path, cost)
                    transfers[tensor, target] = transfer
            home.update(dict.fromkeys(op.outputs, target))
    return tuple(transfers.values())
