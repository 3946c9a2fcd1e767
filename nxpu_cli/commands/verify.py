"""`nxpu verify`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from grammar.diagnostics import BadInput, CompileError
from lowering.compiler.flags import Flags
from lowering.launch.files.reading import read_bytes
from lowering.launch.names import quoted
from nxpu_cli.console import Console
from nxpu_cli.options.common import (
    PATH,
    console_options,
    inputs_option,
    reference_option,
    runtime_option,
    signature_option,
)
from nxpu_cli.options.launch import launch_options

if TYPE_CHECKING:
    from lowering.compiler.program import Program
    from lowering.graph.ir import Graph
    from lowering.launch.pipeline import Pipeline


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
    console: Console,
    **flags: Unpack[Flags],
) -> None:
    """Compare MODEL with the kernel or pipeline INPUT, on random or given data.

    Give the same values and weights as when it was compiled. Inputs that are not given are drawn
    at random.
    """
    from lowering.compiler import driver
    from lowering.compiler.inputs import named_input, read_pipeline, stem_of
    from lowering.compiler.model import recorded_entries
    from lowering.compiler.request import request_from
    from lowering.compiler.verification import verify_program
    from lowering.emit import read
    from lowering.verify.results import Inconclusive, Mismatch
    from nxpu_cli.running.feeds import open_feeds, typed

    request, input_, data = request_from(flags), named_input(path), read_bytes(model)
    contents = read(data, str(model))
    graphs = contents.signatures
    key = signature or (next(iter(graphs)) if len(graphs) == 1 else stem_of(input_))
    if key not in graphs:
        raise BadInput(
            f"{model} has no signature `{key}`", help=f"give --signature, one of {quoted(graphs)}"
        )
    pipeline = replace(read_pipeline(input_, request.launch, console), name=key)
    if not pipeline.manifest and not request.launch.entries:
        pipeline = _narrowed(pipeline, recorded_entries(contents.metadata))
    program = driver.lower(pipeline, request.options, console)
    if pipeline.length:
        if inputs:
            raise BadInput(
                f"a model with a `{pipeline.length.name}` is compared on its samples alone"
            )
        console.info(f"{model} {driver.recorded_agreement(program, data, request.options)}")
        return
    ports = graphs[key].inputs
    given = {
        name: typed(name, stored, ports[name].dtype) if name in ports else stored.values()
        for name, stored in open_feeds(inputs, list(ports)).items()
    }
    try:
        result = verify_program(program, data, request.options, console, given=given, seed=seed)
    except Mismatch as mismatch:
        raise CompileError(
            f"{model} does not match {path}: {mismatch.detail}",
            mismatch.diagnostic.span,
            help=_advice(program, graphs[key], model),
        ) from None
    except Inconclusive as doubt:
        doubt.diagnostic = replace(doubt.diagnostic, help="give real data with --input")
        raise
    for warning in result.warnings:
        console.show(warning)
    console.info(f"{model} matches {path} ({result.compared:,} values compared)")


def _narrowed(pipeline: Pipeline, entries: list[str]) -> Pipeline:
    """One file may give several models, so only the `entries` that went into this one count."""
    by_name = {dispatch.entry.name: dispatch for dispatch in pipeline.dispatches}
    if not entries or not by_name.keys() >= set(entries):
        return pipeline
    return replace(pipeline, commands=tuple(by_name[name] for name in entries))


def _advice(program: Program, graph: Graph, model: Path) -> str:
    from lowering.link.linker import link

    if baked := [name for name in link(program.flow).inputs if name not in graph.inputs]:
        return (
            f"the kernel reads {quoted(baked)}, which the model does not take: "
            "give the --weights and --param that it was compiled with"
        )
    return f"give the values that the model was compiled with; `nxpu inspect {model}` lists them"
