"""A placement as the `placement` object of the JSON report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lowering.devices.placement import Assignment, Placement, Transfer, Verdict
from lowering.devices.profile import Profile
from lowering.emit import tensor_names
from lowering.graph.ir import Tensor


def placement_report(placement: Placement) -> dict[str, Any]:
    profiles, names = placement.targets.profiles, tensor_names(placement.graph)
    stats = {profile.name: _counts(placement, profile) for profile in profiles}
    failed = len(placement.failed)
    total = {key: sum(row[key] for row in stats.values()) for key in ("dispatched", "fallbacks")}
    return {
        "devices": device_records(placement),
        "ops": [_op_record(assignment) for assignment in placement.assignments],
        "partitions": [{"device": p.device, "ops": list(p.ops)} for p in placement.partitions],
        "transfers": [transfer_record(transfer, names) for transfer in placement.transfers],
        "f16": [
            {"name": key, "snr_db": loss.decibels, "wrong": loss.wrong}
            for key, loss in placement.half_losses.items()
        ],
        "stats": {**stats, "failed": failed},
        "total": {**total, "failed": failed},
    }


def device_records(placement: Placement) -> list[dict[str, Any]]:
    return [
        {
            "name": profile.name,
            "kind": profile.kind,
            "available": profile.name not in placement.targets.unavailable,
            "checked": bool(profile.checked_with),
            "checked_with": profile.checked_with or None,
            **_verdict_record(placement.verdicts.get(profile.name, Verdict("predicted"))),
        }
        for profile in placement.targets.profiles
    ]


def _verdict_record(verdict: Verdict) -> dict[str, Any]:
    return {
        "status": verdict.status,
        "tool": verdict.tool or None,
        "reason": verdict.reason or None,
        "mispredicted": verdict.mispredicted,
        **verdict.figures,
    }


def transfer_record(transfer: Transfer, names: Mapping[Tensor, str]) -> dict[str, Any]:
    return {
        "tensor": names[transfer.tensor],
        "from": transfer.source,
        "to": transfer.target,
        "bytes": transfer.bytes,
        "path": transfer.path,
        "estimated_us": transfer.estimated_us,
    }


def _counts(placement: Placement, profile: Profile) -> dict[str, int]:
    taken = [assignment for assignment in placement.assignments if assignment.device is profile]
    return {"dispatched": len(taken), "fallbacks": sum(a.fallback for a in taken)}


def _op_record(assignment: Assignment) -> dict[str, Any]:
    span = assignment.context.op.span
    declined = assignment.declined.items()
    return {
        "op": assignment.context.op.kind,
        "device": assignment.device.name if assignment.device else None,
        "fallback": assignment.fallback,
        "declined": {name: decline.reason for name, decline in declined},
        "rules": {
            name: {"rule": decline.rule, "from": decline.source or None, "fix": decline.fix or None}
            for name, decline in declined
        },
        "source": f"{span.file}:{span.line}" if span else None,
    }
