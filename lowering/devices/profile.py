"""What a device takes, and its reason when it does not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from pathlib import Path

from grammar.frozen import frozen
from lowering.devices.op_attributes import Value, fact
from lowering.devices.op_context import CONTROL_FLOW, OpContext

KINDS = ("npu", "gpu", "cpu")
HOST_MEMORY = "host"
QUANTIZE_FIX = "compile with `--precision int8 --calibration SAMPLES`"


@frozen
class Decline:
    """Why a device does not take an op: the rule, where the rule is from, and any way out.

    An op with a `fatal` decline makes the device refuse the whole model, or compute it wrongly.
    """

    rule: str
    reason: str
    source: str = ""
    fix: str = ""
    fatal: bool = False

    def __str__(self) -> str:
        return f"{self.reason} [{self.rule}]"


@frozen
class Condition:
    """A fact is one of `allowed`, or, if that is None, lies from `low` to `high`."""

    fact: str
    allowed: tuple[Value, ...] | None = None
    low: float = float("-inf")
    high: float = float("inf")

    def holds(self, value: Value) -> bool:
        if self.allowed is not None:
            return value in self.allowed
        return not isinstance(value, str) and self.low <= value <= self.high


@frozen
class Scope:
    """Some ops (None is all of them), at the levels with these positions."""

    ops: frozenset[str] | None
    excluded: frozenset[str]
    levels: range

    def covers(self, kind: str, level: int) -> bool:
        listed = self.ops is None or kind in self.ops
        return listed and kind not in self.excluded and level in self.levels


@frozen
class Support:
    """The device takes these ops on these types (None is all of them), if no limit objects."""

    scope: Scope
    types: tuple[str, ...] | None
    source: str


@frozen
class Limit:
    """An op that meets every `when` must meet every `require`. With no `require`, it is declined.

    A fact that an op does not have fails a `when` and passes a `require`.
    """

    scope: Scope
    when: tuple[Condition, ...]
    require: tuple[Condition, ...]
    decline: Decline

    def objection(self, context: OpContext) -> Decline | None:
        for condition in self.when:
            value = fact(condition.fact, context)
            if value is None or not condition.holds(value):
                return None
        for condition in self.require:
            value = fact(condition.fact, context)
            if value is None or condition.holds(value):
                continue
            if isinstance(value, bool):
                return self.decline
            found = f"{condition.fact.removeprefix('option:').replace('_', ' ')}: {value}"
            return replace(self.decline, reason=f"{self.decline.reason} ({found})")
        return None if self.require else self.decline


@frozen
class Costs:
    """Estimates, in microseconds. The defaults err towards a slow link and a modest device."""

    transfer_us: float = 50.0
    bytes_per_us: float = 1000.0
    launch_us: float = 100.0
    operations_per_us: float = 10000.0


@frozen
class Profile:
    """A device at one of its `levels`. `checked_with` is the tool that confirmed it, if any.

    A device that `folds_shapes` reads a RESHAPE's shape off its result, and ignores the operand.
    One that is at one of its `half_levels` holds float32 tensors as f16. `host` names the
    profile of the CPU beside it. `files` are the user's files that it was read from: its own,
    and those that it extends.
    """

    name: str
    kind: str
    description: str = ""
    memory: str = HOST_MEMORY
    costs: Costs = Costs()
    levels: tuple[str, ...] = ()
    level: int = 0
    support: tuple[Support, ...] = ()
    limits: tuple[Limit, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict)
    folds_shapes: bool = False
    half_levels: range = range(0)
    host: str = "cpu"
    max_partitions: int | None = None
    max_partitions_fix: str = ""
    tool: str = ""
    tool_config: str = ""
    checked_with: str = ""
    files: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def family(self) -> str:
        """The name without a level."""
        return self.name.partition("@")[0]

    @property
    def is_half(self) -> bool:
        return self.level in self.half_levels

    @property
    def config(self) -> str:
        """What its tool is told."""
        return self.tool_config.replace("{level}", self.levels[self.level] if self.levels else "")

    def fault(self, context: OpContext) -> Decline | None:
        """The reason why the op must not even be in a model that this device is given."""
        return self._fault_at(context, self.level)

    def _fault_at(self, context: OpContext, level: int) -> Decline | None:
        fatal = (limit for limit in self.limits if limit.decline.fatal)
        return _first_objection(fatal, context, level)

    def supports(self, kind: str, dtype: str) -> bool:
        """Whether it takes some op of this kind on this type."""
        entries = (entry for entry in self.support if entry.scope.covers(kind, self.level))
        return any(entry.types is None or dtype in entry.types for entry in entries)

    def has_type(self, dtype: Value | None) -> bool:
        return any(entry.types is None or dtype in entry.types for entry in self.support)

    def decline(self, context: OpContext) -> Decline | None:
        """The device's reason not to take the op, or None if it takes it."""
        if self.kind != "cpu" and context.op.kind in CONTROL_FLOW:
            return Decline(
                "control-flow",
                "only the CPU runs control flow",
                fix="bound the loop by a constant or a `--param`, not by buffer contents",
            )
        if self.kind != "cpu" and context.data_dependent:
            return Decline("data-dependent-shape", "a shape here is known only at run time")
        decline = self._decline_at(context, self.level)
        if decline is None:
            return None
        for level in range(self.level + 1, len(self.levels)):
            if self._decline_at(context, level) is None:
                later = f"`--device {self.family}@{self.levels[level]}` takes it"
                return replace(decline, fix="; or ".join(filter(None, (decline.fix, later))))
        return decline

    def _decline_at(self, context: OpContext, level: int) -> Decline | None:
        return (
            self._fault_at(context, level)
            or self._lack_of_support(context, level)
            or _first_objection(self.limits, context, level)
        )

    def _lack_of_support(self, context: OpContext, level: int) -> Decline | None:
        kind, dtype = context.op.kind, fact("type", context)
        entries = [entry for entry in self.support if entry.scope.covers(kind, level)]
        if not entries:
            source = self.support[0].source if self.support else ""
            return Decline("op", f"it has no {kind}", source)
        if any(entry.types is None or dtype in entry.types for entry in entries):
            return None
        types = list(dict.fromkeys(name for entry in entries for name in entry.types or ()))
        reason = f"it takes {kind} on {', '.join(types)}, not on {dtype}"
        return Decline("type", reason, entries[0].source, _type_fix(str(dtype), types))


def _first_objection(limits: Iterable[Limit], context: OpContext, level: int) -> Decline | None:
    covering = (limit for limit in limits if limit.scope.covers(context.op.kind, level))
    return next(filter(None, (limit.objection(context) for limit in covering)), None)


def _type_fix(dtype: str, types: list[str]) -> str:
    if dtype == "float16" and "float32" in types:
        return "compile with `--io float`"
    if dtype.startswith("float") and "int8" in types:
        return QUANTIZE_FIX
    if dtype == "int16" and "int8" in types:
        return "compile with `--precision int8`"
    if dtype in ("int8", "int16") and "float32" in types:
        return "compile with `--precision keep`"
    if "int" in dtype and "float32" in types:
        return "compute this in f32"
    return ""
