"""`nxpu verify`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from grammar.diagnostics import BadInput, CompileError
from lowering.options import Options, Reference, Runtime
from nxpu_cli.console import Console
from nxpu_cli.files import read_bytes
from nxpu_cli.options.common import (
    PATH,
    console_options,
    inputs_option,
    launch_options,
    reference_option,
    runtime_option,
    signature_option,
)


@click.command("verify", short_help="Compare a model with its kernel.")
@click.argument("path", type=PATH, metavar="INPUT")
@click.argument("model", type=PATH, metavar="MODEL")
@launch_options
@inputs_option
@click.option("--seed", type=click.IntRange(0), default=0, help="For the random inputs.")
@signature_option
@runtime_option
@reference_option
@console_options
def command(
    path: Path,
    model: Path,
    inputs: tuple[str, ...],
    seed: int,
    signature: str | None,
    symbolic_dim: int,
    layout: dict[str, str],
    runtime: Runtime,
    reference: Reference,
    console: Console,
    **flags: Any,
) -> None:
    """Compare MODEL with the kernel or pipeline INPUT, on random or given data.

    Give the same values as when it was compiled. Inputs that are not given are drawn at random.
    """
    from lowering import driver
    from lowering.emit import read
    from lowering.launch.names import quoted
    from lowering.link.checking import verify_program
    from lowering.verify.check import Mismatch
    from nxpu_cli.compiling.inputs import launch_from, named_input, read_pipeline, stem_of
    from nxpu_cli.running.feeds import open_feeds, typed

    options = Options(
        symbolic_dim, channels_last=tuple(layout), runtime=runtime, reference=reference
    )
    data, input_ = read_bytes(model), named_input(path)
    graphs = read(data, str(model)).signatures
    key = signature or (next(iter(graphs)) if len(graphs) == 1 else stem_of(input_))
    if key not in graphs:
        raise BadInput(
            f"{model} has no signature `{key}`", help=f"give --signature, one of {quoted(graphs)}"
        )
    pipeline = replace(read_pipeline(input_, launch_from(**flags), console), name=key)
    program = driver.lower(pipeline, options, console)
    ports = graphs[key].inputs
    given = {
        name: typed(name, stored, ports[name].dtype) if name in ports else stored.values()
        for name, stored in open_feeds(inputs, list(ports)).items()
    }
    try:
        verification = verify_program(program, data, options, console, given=given, seed=seed)
    except Mismatch as mismatch:
        raise CompileError(
            f"{model} does not match {path}: {mismatch.detail}",
            mismatch.diagnostic.span,
            help="check that the values given are those that the model was compiled with",
        ) from None
    for warning in verification.warnings:
        console.show(warning)
    if verification.status != "passed":
        raise CompileError("the comparison was inconclusive", help="give real data with --input")
    console.info(f"{model} matches {path} ({verification.compared:,} values compared)")
