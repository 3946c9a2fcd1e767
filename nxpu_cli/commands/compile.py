"""`nxpu compile`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from grammar.diagnostics import BadInput, CompileError, Diagnostic
from lowering.options import Options, Verify
from nxpu_cli.console import Console
from nxpu_cli.files import read_bytes, write_all
from nxpu_cli.options.common import (
    PATH,
    console_options,
    launch_options,
    reference_option,
    runtime_option,
)
from nxpu_cli.options.devices import device_options
from nxpu_cli.options.precision import precision_options
from nxpu_cli.reports.json_report import as_strict_json, report

if TYPE_CHECKING:
    from lowering.launch.pipeline import Pipeline
    from nxpu_cli.compiling.build import Built


@dataclass(frozen=True, slots=True)
class Destination:
    """`stem` is set where `-o` names the model's file."""

    folder: Path
    stem: str | None

    @classmethod
    def of(cls, output: Path | None) -> Destination:
        if output is not None and output.suffix == ".tflite" and not output.is_dir():
            return cls(output.parent, output.stem)
        return cls(output or Path(), None)

    def rename(self, planned: dict[str, list[Pipeline]]) -> dict[str, list[Pipeline]]:
        if self.stem is None:
            return planned
        if len(planned) > 1:
            raise BadInput(
                f"-o names one file, but there are {len(planned)} models: {', '.join(planned)}",
                help="give a folder, or choose entry points with --entry",
            )
        return {self.stem: next(iter(planned.values()))}


def _report_path(_: object, __: object, path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in (".json", ".html"):
        raise click.BadParameter("its name must end in .json or .html")
    return path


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
@click.option("--no-fuse", is_flag=True, help="One model for each entry point.")
@precision_options
@device_options
@click.option("--require-native", is_flag=True, help="Fail if any part takes the generic lowering.")
@click.option(
    "--verify",
    type=click.Choice(get_args(Verify)),
    default="run",
    show_default=True,
    help="Run the model and compare it with the kernel, only load it, or neither.",
)
@runtime_option
@reference_option
@click.option(
    "--report",
    "report_path",
    type=PATH,
    metavar="FILE",
    callback=_report_path,
    help="Write everything learnt to this .json or .html file.",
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
    report_path: Path | None,
    depfile: Path | None,
    emit: str | None,
    check: bool,
    dry_run: bool,
    deny_warnings: bool,
    split: bool,
    vela: str | None,
    console: Console,
    **flags: Any,
) -> None:
    """Compile WGSL kernels, or a pipeline, to a verified TFLite model.

    INPUT is a .wgsl file, - for standard input, or a .toml manifest. Several kernel files give a
    model each. Several manifests give one model, with a signature each.
    """
    from nxpu_cli.compiling.build import Extras, build, plan
    from nxpu_cli.compiling.inputs import launch_from, named_input
    from nxpu_cli.reports import stages

    other_sources = [*flags["params_files"], *_profile_paths(flags["devices"])]
    as_page = report_path is not None and report_path.suffix.lower() == ".html"
    options = _options(flags, split, per_op_error=as_page or console.verbosity > 0)
    launch, destination = launch_from(**flags), Destination.of(output)
    inputs = [named_input(path) for path in paths]
    stops = output is None and report_path is None and not check
    if emit == "ast":
        stages.print_ast(inputs, launch)
        if stops:
            return
    planned = destination.rename(plan(inputs, launch, options, console))
    if emit == "lifted":
        stages.print_lifted(planned, options, console if stops else None)
        if stops:
            return
    models = build(planned, options, Extras(split, vela), console)
    if emit == "graph":
        stages.print_graphs(models)
    if deny_warnings:
        _deny_warnings(console)
    files = {p: data for built in models for p, data in built.files(destination.folder).items()}
    extra_files = {}
    if depfile:
        from nxpu_cli.compiling.depfile import depfile as rule
        from nxpu_cli.compiling.depfile import files_read

        read = [path for each in planned.values() for p in each for path in files_read(p)]
        calibration = click.get_current_context().params["calibration"]
        targets = [destination.folder / built.file_name for built in models]
        extra_files[depfile] = rule(targets, [*read, *other_sources, *filter(None, [calibration])])
    if report_path:
        extra_files[report_path] = _report(models, console.seen, options.verify, as_page)
    if check:
        _check_up_to_date(files)
    writes_models = not (check or dry_run or (emit and stops))
    write_all((files if writes_models else {}) | extra_files)
    outcome = "wrote" if writes_models else "up to date:" if check else "did not write"
    for line in _summary(models, destination.folder, outcome, options, console.verbosity):
        console.info(line)


def _profile_paths(devices: Sequence[str]) -> list[Path]:
    return [Path(name) for names in devices for name in names.split(",") if name.endswith(".toml")]


def _options(flags: dict[str, Any], split: bool, per_op_error: bool) -> Options:
    """Takes its own out of `flags`, which leaves those of the launch."""
    from nxpu_cli.compiling.build import targets_from

    devices, unavailable, require_npu = map(flags.pop, ("devices", "unavailable", "require_npu"))
    targets = targets_from(devices, unavailable, require_npu, split)
    same = ("symbolic_dim", "require_native", "precision", "verify", "runtime", "reference")
    return Options(
        fuse_entries=not flags.pop("no_fuse"),
        channels_last=tuple(flags.pop("layout")),
        targets=targets,
        per_op_error=per_op_error,
        **{name: flags.pop(name) for name in same},
    )


def _report(
    models: Sequence[Built], diagnostics: Sequence[Diagnostic], verify: Verify, as_page: bool
) -> bytes:
    if as_page:
        from nxpu_cli.reports.html_report import page

        return page(models, diagnostics, verify)
    return as_strict_json(report(models, diagnostics, verify), indent=2).encode()


def _deny_warnings(console: Console) -> None:
    if warnings := [diagnostic for diagnostic in console.seen if diagnostic.level == "warning"]:
        count = f"{len(warnings)} warning{'s' * (len(warnings) > 1)}"
        first = f": {warnings[0].message}" if console.verbosity < 0 else ""
        raise CompileError(f"--deny-warnings forbids {count}{first}")


def _check_up_to_date(files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        if not path.is_file() or read_bytes(path) != data:
            raise CompileError(
                f"{path} is {'out of date' if path.is_file() else 'missing'}",
                help="run the same command without --check",
            )


def _summary(
    models: Sequence[Built], folder: Path, outcome: str, options: Options, verbosity: int
) -> Iterator[str]:
    from lowering.graph.printer import format_type

    for built in models:
        signatures = built.model.signatures
        count = sum(len(signature.graph.ops) for signature in signatures)
        facts = [f"{count} op{'s' * (count != 1)}", f"{len(built.model.data):,} bytes"]
        if all(s.verification and s.verification.status == "passed" for s in signatures):
            facts.append(
                "verified before quantization" if options.precision.changes_model else "verified"
            )
        names = "".join(f", {name}" for name in built.companions)
        yield f"{outcome} {folder / built.file_name} ({', '.join(facts)}){names}"
        for signature in signatures if verbosity > 0 else ():
            yield from map(str, signature.accuracy.ops if signature.accuracy else ())
            for side, ports in (
                ("input", signature.graph.inputs),
                ("output", signature.graph.outputs),
            ):
                for name, tensor in ports.items():
                    yield f"{signature.name}: {side} `{name}` is {format_type(tensor)}"
