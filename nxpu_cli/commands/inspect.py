"""`nxpu inspect`: what is in any `.tflite` file, and where it would run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from lowering.launch.files.reading import read_bytes
from nxpu_cli.console import Console
from nxpu_cli.options.common import PATH, console_options
from nxpu_cli.options.target import device_options


@click.command("inspect")
@click.argument("path", metavar="MODEL", type=PATH)
@device_options
@console_options
def command(path: Path, console: Console, **flags: Any) -> None:
    """Show the ops, tensors and quantization of any .tflite file.

    With --device, also show where each op would run. The model is taken as it is, not rewritten.
    """
    from lowering.devices import advice
    from lowering.devices.placement import place
    from lowering.devices.targets import resolve_targets
    from nxpu_cli.reports import inspection

    targets = resolve_targets(**flags) if any(flags.values()) else None
    model = inspection.read_model(read_bytes(path), str(path))
    placements = {key: place(graph, targets) for key, graph in model.signatures.items() if targets}
    if console.format == "json":
        click.echo(json.dumps(inspection.as_json(model, placements), indent=2))
    else:
        click.echo(inspection.as_text(model, placements))
    for diagnostic in dict.fromkeys(d for p in placements.values() for d in advice.remarks(p)):
        console.show(diagnostic)
    for placement in placements.values():
        if placement.failed:
            raise advice.refusal(placement)
