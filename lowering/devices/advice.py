"""What a placement has to tell the user: declines, islands, unchecked profiles, and misses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from grammar.diagnostics import Diagnostic, Unsupported
from lowering.devices.costs import operations
from lowering.devices.op_attributes import fact
from lowering.devices.placement import Assignment, Placement
from lowering.devices.profile import Profile
from lowering.misses import Miss

# Edits to a kernel that make an op unnecessary, for a device that lacks the op altogether.
_EDITS = {
    **dict.fromkeys(
        ("GATHER", "GATHER_ND", "SCATTER_ND"),
        "index by sums of ids times constants, or do this look-up on the host",
    ),
    **dict.fromkeys(("SELECT", "SELECT_V2"), "write the choice with `min`, `max` or `clamp`"),
    **dict.fromkeys(("SIN", "COS"), "compute the values on the host, and bind them as a table"),
    "POW": "write a small whole power as a product",
    "DYNAMIC_UPDATE_SLICE": "give the position with `--param` and not `--dynamic`",
}


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def summary(placement: Placement) -> str:
    counts = Counter(a.device.name for a in placement.assignments if a.device)
    shares = [f"{counted(counts[p.name], 'op')} on {p.name}" for p in placement.targets.profiles]
    text = f"placement: {', '.join(shares)}; {counted(len(placement.partitions), 'partition')}"
    if transfers := placement.transfers:
        cost = sum(transfer.estimated_us for transfer in transfers)
        text += f", {counted(len(transfers), 'transfer')} (an estimated {cost:.0f} µs)"
    return text


def refusal(placement: Placement) -> Unsupported:
    """The error for a placement with failed or faulty ops, and every device's reason for each."""
    failed = placement.failed or placement.faulty
    ops = counted(len(failed), "op")
    if not placement.failed:
        lines = [f"{ops} would spoil the whole model on a device that is given it"]
    elif placement.targets.require_npu:
        lines = [f"`--require-npu`: {ops} cannot run on an NPU"]
    else:
        lines = [f"no device takes {ops}"]
    for group in _alike(failed):
        span = group[0].context.op.span
        lines.append(f"  {f'{span}: ' if span else ''}{_verdict(group)}")
    span = next(filter(None, (a.context.op.span for a in failed)), None)
    way_out = "" if placement.failed else "`--split` gives each device only its own ops"
    fixes = "; or ".join(filter(None, (_fixes(failed), way_out)))
    return Unsupported("\n".join(lines), span, help=fixes)


def _declines(placement: Placement) -> Iterator[Diagnostic]:
    """One warning for each source line, op and set of reasons."""
    for group in _alike(a for a in placement.assignments if a.declined):
        span = group[0].context.op.span
        yield Diagnostic("warning", _verdict(group), span, help=_fixes(group))


def _alike(assignments: Iterable[Assignment]) -> Iterable[list[Assignment]]:
    groups: dict[object, list[Assignment]] = {}
    for assignment in assignments:
        op = assignment.context.op
        key = (op.span, op.kind, tuple(assignment.declined.items()))
        groups.setdefault(key, []).append(assignment)
    return groups.values()


def _verdict(group: list[Assignment]) -> str:
    first = group[0]
    subject = first.context.op.kind + (f" ({len(group)} ops)" if len(group) > 1 else "")
    if first.device is not None:
        subject += f" {'falls back to' if first.fallback else 'runs on'} {first.device.name}"
    reasons = "; ".join(f"not {name}: {decline}" for name, decline in first.declined.items())
    return f"{subject}; {reasons}" if reasons else subject


def _fixes(assignments: list[Assignment]) -> str:
    fixes = [
        decline.fix or (_EDITS.get(assignment.context.op.kind) if decline.rule == "op" else "")
        for assignment in assignments
        for decline in assignment.declined.values()
    ]
    return "; ".join(dict.fromkeys(filter(None, fixes)))


def never_checked(name: str) -> Diagnostic:
    return Diagnostic("info", f"the profile `{name}` was never checked against its device")


def remarks(placement: Placement) -> Iterator[Diagnostic]:
    """All that there is to say of a placement, but for why its failed ops failed."""
    yield from (never_checked(p.name) for p in placement.targets.profiles if not p.checked_with)
    if not placement.failed:
        yield from _declines(placement)
        yield from _surplus_partitions(placement)
        yield from _islands(placement)


def _surplus_partitions(placement: Placement) -> Iterator[Diagnostic]:
    for profile in placement.targets.profiles:
        parts = [part for part in placement.partitions if part.device == profile.name]
        if profile.max_partitions is not None and len(parts) > profile.max_partitions:
            yield Diagnostic(
                "warning",
                f"{profile.name} gets {len(parts)} partitions, but by default it keeps only "
                f"{profile.max_partitions} of a model's, and leaves the others to the CPU",
                placement.graph.ops[parts[profile.max_partitions].ops[0]].span,
                help="; or ".join(filter(None, (profile.max_partitions_fix, "use `--split`"))),
            )


def _islands(placement: Placement) -> Iterator[Diagnostic]:
    """Warns of an accelerator's partition, among others, that costs more than it saves."""
    if len(placement.partitions) < 2:
        return
    profiles = {profile.name: profile for profile in placement.targets.profiles}
    host = placement.targets.host
    for part, transfers_us in zip(placement.partitions, _transfer_shares(placement), strict=True):
        device = profiles[part.device]
        work = sum(operations(placement.assignments[index].context) for index in part.ops)
        saved = work / host.costs.operations_per_us - work / device.costs.operations_per_us
        cost = transfers_us + device.costs.launch_us
        if device.kind != "cpu" and cost > saved:
            ops = [placement.graph.ops[index] for index in part.ops]
            kinds = ", ".join(dict.fromkeys(op.kind for op in ops))
            yield Diagnostic(
                "warning",
                f"the island of {kinds} on {device.name} costs an estimated {cost:.0f} µs to "
                f"reach and leave, and saves {max(saved, 0):.0f} µs",
                ops[0].span,
                help="mend the declined ops beside it, or run this part on the CPU",
            )


def _transfer_shares(placement: Placement) -> list[float]:
    """For each partition, the cost of the transfers into it and of those of its results."""
    ops = placement.graph.ops
    origin = {
        tensor: position
        for position, part in enumerate(placement.partitions)
        for index in part.ops
        for tensor in ops[index].outputs
    }
    shares = [0.0] * len(placement.partitions)
    for transfer in placement.transfers:
        shares[transfer.before] += transfer.estimated_us
        shares[origin[transfer.tensor]] += transfer.estimated_us
    return shares


def misses(placement: Placement) -> tuple[Miss, ...]:
    """A record for each op that is off the NPU or, if no NPU was named, off the GPU."""
    profiles = placement.targets.profiles
    kind = "npu" if any(profile.kind == "npu" for profile in profiles) else "gpu"
    wanted = [profile for profile in profiles if profile.kind == kind]
    counts = Counter(_miss(assignment, wanted) for assignment in placement.assignments)
    return tuple(replace(miss, count=count) for miss, count in counts.items() if miss)


def _miss(assignment: Assignment, wanted: list[Profile]) -> Miss | None:
    context, used = assignment.context, assignment.device
    device = next((p.name for p in wanted if p.name in assignment.declined), None)
    if device is None or used is None or used.kind == wanted[0].kind:
        return None
    decline = assignment.declined[device]
    key = f"{context.op.kind}({fact('type', context)}):{decline.rule}"
    return Miss(key, used.name, decline.reason, context.op.span, device)
