"""How often the Ethos-U profiles and Vela put an op on the same side.

    python benchmarks/vela_agreement.py FOLDER...

Every `.tflite` below each folder is placed with a profile and compiled by Vela. A model that Vela
fails as a whole has no split, so it is counted apart, with whether the profile foresaw that.
"""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

from grammar.diagnostics import CompileError
from lowering.devices.drift import ops_taken
from lowering.devices.placement import place
from lowering.devices.targets import Targets, resolve_targets
from lowering.emit import read

DEVICES = ("ethos-u55", "ethos-u85")


def compare(path: Path, targets: Targets) -> Counter[str]:
    profile, graph = targets.profiles[0], read(path.read_bytes(), str(path)).graph
    assignments = place(graph, targets).assignments
    foreseen = any(decline.fatal for a in assignments for decline in a.declined.values())
    try:
        taken = ops_taken(graph, profile)
    except CompileError as error:
        if not foreseen:
            print(f"  {path}: {error}")
        return Counter(failed=1, foreseen=foreseen)
    counts = Counter(models=1, ops=len(taken), npu=sum(taken))
    for position, (assignment, on_npu) in enumerate(zip(assignments, taken, strict=True)):
        counts["agreed"] += assignment.on_npu == on_npu
        if assignment.on_npu != on_npu:
            verdict = assignment.declined.get(profile.name, "Vela declines it")
            print(f"  {path}: op {position}, {assignment.context.op.kind}: {verdict}")
    return counts


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        for device in DEVICES:
            targets, total = resolve_targets([device]), Counter[str]()
            for path in sorted(folder.rglob("*.tflite")):
                total.update(compare(path, targets))
            print(
                f"{folder}, {device}: {total['agreed']} of {total['ops']} ops agree "
                f"({total['agreed'] / max(total['ops'], 1):.2%}) in {total['models']} models; "
                f"Vela puts {total['npu']} on the NPU; it fails {total['failed']} more models, "
                f"{total['foreseen']} of them as foreseen",
                flush=True,
            )


if __name__ == "__main__":
    main()
