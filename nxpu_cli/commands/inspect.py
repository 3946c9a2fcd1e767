"""`nxpu inspect`: what is in any `.tflite` file, and where it would run."""

from __future__ import annotations

import json
from pathlib import Path

import click

from nxpu_cli.console import Console
from nxpu_cli.options.devices import target_options


@click.command("inspect")
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@target_options
@click.option("--format", "format_", type=click.Choice(["text", "json"]), default="text")
@click.pass_obj
def command(
    console: Console,
    path: Path,
    devices: tuple[str, ...],
    unavailable: tuple[str, ...],
    require_npu: bool,
    format_: str,
) -> None:
    """Show the ops, tensors and quantization of any .tflite file.

    With --device, also show where each op would run. The model is taken as it is, not rewritten.
    """
    from lowering.devices import advice
    from lowering.devices.placement import place
    from lowering.devices.targets import resolve_targets
    from nxpu_cli.files import read_bytes
    from nxpu_cli.reports import inspection

    console.format = format_
    planned = devices or unavailable or require_npu
    targets = resolve_targets(devices, unavailable, require_npu) if planned else None
    model = inspection.read_model(read_bytes(path), str(path))
    placements = {key: place(graph, targets) for key, graph in model.signatures.items() if targets}
    if format_ == "json":
        click.echo(json.dumps(inspection.as_json(model, placements), indent=2))
    else:
        click.echo(inspection.as_text(model, placements))
    for diagnostic in dict.fromkeys(d for p in placements.values() for d in advice.remarks(p)):
        console.show(diagnostic)
    for placement in placements.values():
        if placement.failed:
            raise advice.refusal(placement)
