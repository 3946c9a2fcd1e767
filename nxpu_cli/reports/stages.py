"""Prints what is between the stages, for `--emit`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import click

from grammar.printer import format_module
from lowering.compiler import driver
from lowering.compiler.build import Built
from lowering.compiler.inputs import Input, Manifest, is_manifest, read_kernel, read_pipeline
from lowering.compiler.listener import Collector, Listener
from lowering.compiler.options import Options
from lowering.graph.printer import format_graph
from lowering.launch.given import Launch
from lowering.launch.pipeline import Kernel, Pipeline, subject_of


def print_ast(inputs: Sequence[Input], launch: Launch) -> None:
    kernels: list[Kernel] = []
    for input_ in inputs:
        if isinstance(input_, Manifest) or is_manifest(input_):
            dispatches = read_pipeline(input_, launch, Collector()).dispatches
            kernels += dict.fromkeys(dispatch.kernel for dispatch in dispatches)
        else:
            kernels.append(read_kernel(input_, launch))
    _print([(kernel.file, format_module(kernel.module)) for kernel in kernels])


def print_lifted(
    planned: Mapping[str, Sequence[Pipeline]], options: Options, listener: Listener | None
) -> None:
    sections = []
    for pipeline in (pipeline for pipelines in planned.values() for pipeline in pipelines):
        for step in driver.lower(pipeline, options, listener or Collector()).steps.values():
            sections.append((subject_of([step.dispatch]), str(step.lifted.formulas)))
    _print(sections)


def print_graphs(models: Sequence[Built]) -> None:
    _print(
        [
            (f"{built.file_name}, {signature.name}", format_graph(signature.graph))
            for built in models
            for signature in built.model.signatures
        ]
    )


def _print(sections: Sequence[tuple[str, str]]) -> None:
    for title, text in sections:
        click.echo(f"// {title}\n" * (len(sections) > 1) + text.rstrip("\n"))
