"""`nxpu check`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from grammar.diagnostics import CompileError
from nxpu_cli.console import Console
from nxpu_cli.options.common import PATH, console_options
from nxpu_cli.options.launch import template_options


@click.command("check", short_help="Check kernels, and list what a compile wants.")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="FILE...")
@template_options
@console_options
def command(
    paths: tuple[Path, ...], defines: dict[str, str], include: tuple[Path, ...], console: Console
) -> None:
    """Parse and type-check kernels or manifests.

    Lists each entry point with its bindings, and the values that a compile wants.
    """
    from lowering.compiler.inputs import named_input, read_pipeline
    from lowering.launch.given import Launch
    from nxpu_cli.reports.outline import outline, outline_text

    launch = Launch(defines=defines, include=include)
    outlines, has_failed = [], False
    for path in paths:
        try:
            outlines.append(outline(read_pipeline(named_input(path), launch, console)))
        except CompileError as error:
            console.show(error.diagnostic)
            has_failed = True
    if console.verbosity >= 0 and console.format == "json":
        click.echo(json.dumps({"schema_version": 1, "files": outlines}, indent=2))
    elif console.verbosity >= 0 and outlines:
        click.echo("\n".join(map(outline_text, outlines)))
    if has_failed:
        raise click.exceptions.Exit(1)
