"""`nxpu compile`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from grammar.diagnostics import BadInput, CompileError, Diagnostic
from lowering.compiler.flags import Flags
from lowering.compiler.options import Options, Verify
from lowering.files import write_all
from lowering.language.settings import BUNDLE_HEADER_BYTES
from lowering.launch.files.reading import read_bytes
from nxpu_cli.console import Console
from nxpu_cli.options.common import (
    PATH,
    choice_option,
    console_options,
    reference_option,
    runtime_option,
)
from nxpu_cli.options.language import language_options
from nxpu_cli.options.launch import launch_options
from nxpu_cli.options.target import device_options, precision_options

if TYPE_CHECKING:
    from lowering.compiler.build import Built, Planned


def _report_paths(_: object, __: object, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    if any(path.suffix.lower() not in (".json", ".html") for path in paths):
        raise click.BadParameter("its name must end in .json or .html")
    return paths


@click.command("compile", short_help="Compile kernels or a pipeline to a TFLite model.")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="INPUT...")
@click.option(
    "-t",
    "--target",
    type=click.Choice(["tflite", "litert"]),
    default="tflite",
    expose_value=False,
    help="Two names for the one target.",
)
@click.option(
    "-o",
    "--output",
    type=PATH,
    help="A folder, or for one model a file name that ends in .tflite. Default: this folder.",
)
@launch_options
@click.option(
    "--no-fuse",
    "fuse",
    is_flag=True,
    callback=lambda _, __, is_given: not is_given,
    help="One model for each entry point.",
)
@precision_options
@language_options
@click.option(
    "--vela",
    metavar="CONFIG",
    help="Also compile with Arm's Vela for this accelerator, such as ethos-u55-128.",
)
@click.option(
    "--aot",
    metavar="VENDOR@SOC",
    help="Also compile ahead of time with a vendor's plugin for LiteRT, such as qualcomm@SM8750.",
)
@click.option(
    "--c-source",
    is_flag=True,
    help="Also write the model as a C array, with the ops and the arena that TFLite Micro needs.",
)
@device_options
@click.option(
    "--split", is_flag=True, help="Also write one model for each partition, and plan.json."
)
@click.option("--require-native", is_flag=True, help="Fail if any part takes the generic lowering.")
@choice_option(
    "--verify", "Run the model and compare it with the kernel, only load it, or neither."
)
@runtime_option
@reference_option
@click.option(
    "--report",
    "reports",
    multiple=True,
    type=PATH,
    metavar="FILE",
    callback=_report_paths,
    help="Write everything learnt to this .json or .html file. May be repeated.",
)
@click.option("--depfile", type=PATH, metavar="FILE", help="Write a rule for make or ninja.")
@click.option(
    "--emit",
    type=click.Choice(["ast", "lifted", "graph"]),
    help="Print that stage. A model is then written only if -o is given.",
)
@click.option("--check", is_flag=True, help="Write no model; fail if the one there is out of date.")
@click.option("--dry-run", is_flag=True, help="Do everything, but write no model.")
@click.option("--deny-warnings", is_flag=True, help="Fail if there is any warning.")
@console_options
def command(
    paths: tuple[Path, ...],
    output: Path | None,
    reports: tuple[Path, ...],
    depfile: Path | None,
    emit: str | None,
    check: bool,
    dry_run: bool,
    deny_warnings: bool,
    console: Console,
    **flags: Unpack[Flags],
) -> None:
    """Compile WGSL kernels, or a pipeline, to a verified TFLite model.

    INPUT is a .wgsl file, - for standard input, or a .toml manifest. Several kernel files give a
    model each. Several manifests give one model, with a signature each.
    """
    from lowering.compiler.build import build, plan, require_distinct
    from lowering.compiler.inputs import named_input
    from lowering.compiler.request import request_from
    from nxpu_cli.depfile import files_read, make_rule
    from nxpu_cli.reports import stages

    request = request_from(flags, per_op_error=any(map(_is_page, reports)) or console.verbosity > 0)
    inputs = [named_input(path) for path in paths]
    only_prints = emit is not None and output is None and not reports and not check
    if emit == "ast":
        stages.print_ast(inputs, request.launch)
        if only_prints:
            return
    folder, planned = _destination(output, plan(inputs, request, console))
    if emit == "lifted":
        # If the compile goes on, it gives the same messages itself.
        stages.print_lifted(planned, request.options, console if only_prints else None)
        if only_prints:
            return
    models = build(planned, request, console)
    if emit == "graph":
        stages.print_graphs(models)
    if deny_warnings:
        _deny_warnings(console)

    files = {folder / name: data for built in models for name, data in built.files.items()}
    require_distinct(map(os.path.abspath, [*files, *set(reports), *filter(None, [depfile])]))
    if check:
        _check_up_to_date(files)
    writes_models = not (check or dry_run or only_prints)
    written = files if writes_models else {}
    for path in reports:
        written[path] = _report(path, models, console.seen, request.options.verify)
    if depfile:
        targets = [folder / built.file_name for built in models]
        written[depfile] = make_rule(targets, files_read(planned, request.options, flags))
    write_all(written)
    outcome = "wrote" if writes_models else "up to date:" if check else "did not write"
    for built in models:
        console.info(f"{outcome} {_summary(built, folder, request.options)}")
        for line in _details(built) if console.verbosity > 0 else ():
            console.info(line)


def _destination(output: Path | None, planned: Planned) -> tuple[Path, Planned]:
    """The folder, and the models under the name that `-o` gives, if it names a file."""
    if output is None or output.suffix != ".tflite" or output.is_dir():
        return output or Path(), planned
    if len(planned) > 1:
        raise BadInput(
            f"-o names one file, but there are {len(planned)} models: {', '.join(planned)}",
            help="give a folder, or choose entry points with --entry",
        )
    (pipelines,) = planned.values()
    return output.parent, {output.stem: pipelines}


def _is_page(path: Path) -> bool:
    return path.suffix.lower() == ".html"


def _report(
    path: Path, models: Sequence[Built], diagnostics: Sequence[Diagnostic], verify: Verify
) -> bytes:
    from lowering.compiler.report import as_strict_json, report
    from nxpu_cli.reports.html_report import page

    if _is_page(path):
        return page(models, diagnostics, verify)
    return as_strict_json(report(models, diagnostics, verify), indent=2).encode()


def _deny_warnings(console: Console) -> None:
    if warnings := [diagnostic for diagnostic in console.seen if diagnostic.level == "warning"]:
        count = f"{len(warnings)} warning{'s' * (len(warnings) > 1)}"
        first = f": {warnings[0].message}" if console.verbosity < 0 else ""
        raise CompileError(f"--deny-warnings forbids {count}{first}")


def _check_up_to_date(files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        start = BUNDLE_HEADER_BYTES if path.suffix == ".litertlm" else 0
        if not path.is_file() or read_bytes(path)[start:] != data[start:]:
            raise CompileError(
                f"{path} is {'out of date' if path.is_file() else 'missing'}",
                help="run the same command without --check",
            )


def _summary(built: Built, folder: Path, options: Options) -> str:
    signatures = built.model.signatures
    count = sum(len(signature.graph.ops) for signature in signatures)
    facts = [f"{count} op{'s' * (count != 1)}", f"{len(built.model.data):,} bytes"]
    if all(each.verification for each in signatures):
        is_quantized = options.precision.changes_model
        facts.append("verified before quantization" if is_quantized else "verified")
    return ", ".join([f"{folder / built.file_name} ({', '.join(facts)})", *built.companions])


def _details(built: Built) -> Iterator[str]:
    """What `-v` adds."""
    from lowering.graph.printer import format_type

    for signature in built.model.signatures:
        yield from map(str, signature.accuracy.worst_first() if signature.accuracy else ())
        for side, ports in (("input", signature.graph.inputs), ("output", signature.graph.outputs)):
            for name, tensor in ports.items():
                yield f"{signature.name}: {side} `{name}` is {format_type(tensor)}"
