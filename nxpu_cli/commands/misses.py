"""`nxpu misses`: what took the generic lowering or fell off the NPU, over many builds."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from grammar.diagnostics import Diagnostic
from nxpu_cli.columns import columns
from nxpu_cli.console import Console
from nxpu_cli.options.common import PATH, console_options

if TYPE_CHECKING:
    from lowering.devices.histogram import Bar

LONGEST_BAR = 20
SCHEMA_VERSION = 1


@click.command("misses")
@click.argument("reports", metavar="REPORT...", nargs=-1, required=True, type=PATH)
@console_options
def command(reports: tuple[Path, ...], console: Console) -> None:
    """Count what took the generic lowering or fell off the NPU.

    Each REPORT is a JSON file from `nxpu compile --report`.
    """
    from lowering.devices.histogram import histogram
    from lowering.launch.tables import Table

    bars, keyless = histogram(Table.of_json(path) for path in reports)
    if keyless:
        console.show(Diagnostic("warning", f"records left out for lack of a key: {keyless}"))
    if console.format == "json":
        counts = {"schema_version": SCHEMA_VERSION, "reports": len(reports), "keyless": keyless}
        click.echo(json.dumps({**counts, "misses": [_record(bar) for bar in bars]}, indent=2))
    elif bars:
        heading = ("COUNT", "", "REPORTS", "KEY", "DEVICE", "INSTEAD", "MOSTLY AT", "REASON")
        click.echo(columns([heading, *(_row(bar, bars[0].count) for bar in bars)]))
    else:
        click.echo("no misses")


def _record(bar: Bar) -> dict[str, Any]:
    return {
        "key": bar.key,
        "device": bar.device or None,
        "fallback": bar.fallback or None,
        "count": bar.count,
        "reports": len(bar.reports),
        "reasons": dict(bar.reasons.most_common()),
        "sources": dict(bar.sources.most_common()),
    }


def _row(bar: Bar, tallest: int) -> tuple[object, ...]:
    source, reason = (max(c, key=c.__getitem__, default="-") for c in (bar.sources, bar.reasons))
    marks = "#" * max(LONGEST_BAR * bar.count // tallest, 1)
    where = (bar.device or "-", bar.fallback or "-")
    return (bar.count, marks, len(bar.reports), bar.key, *where, source, reason)
