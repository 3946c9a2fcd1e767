"""`nxpu capture`: record a running WebGPU program as a manifest."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from grammar.diagnostics import BadInput
from lowering.compiler.flags import Flags, whole
from lowering.recording.inference.choices import BrowserSettings, Choices
from nxpu_cli.commands.compile import command as compile_command
from nxpu_cli.console import Console
from nxpu_cli.options.common import (
    PATH,
    Assignment,
    assignments_option,
    console_options,
    names_option,
    one_number,
)

URL = re.compile(r"(https?|file)://", re.IGNORECASE)
TRACE_SUFFIX = ".nxtrace"
HEADLESS_TIMEOUT = 120.0
NO_END = 2**62


def parse_runs(_: click.Context, __: click.Parameter, text: str | None) -> tuple[range, ...]:
    spans = []
    for part in text.split(",") if text is not None else ():
        found = re.fullmatch(r"\s*([1-9][0-9]{0,8})(-([0-9]{1,9})?)?\s*", part)
        last = found and (int(found[3] or NO_END) if found[2] else int(found[1]))
        if not found or not last or last < int(found[1]):
            raise click.BadParameter(f"'{part}' is not a run or a range of runs, as in 2,4-6,9-")
        spans.append(range(int(found[1]), last + 1))
    return tuple(spans)


def parse_maximum(text: str) -> int:
    return whole("it", one_number(text), least=0)


def parse_shape(text: str) -> tuple[int | str, ...]:
    words = (word.strip() for word in text.split(","))
    return tuple(int(word) if re.fullmatch("[0-9]{1,10}", word) else word for word in words)


def print_script(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from nxpu_cli.capture.recorders import recorder_script

        click.echo(recorder_script(), nl=False)
        context.exit()


@click.command("capture", short_help="Record a WebGPU program as a manifest, or as a model.")
@click.argument("target", nargs=-1, required=True, metavar="URL | TRACE | -- PROGRAM [ARGS]...")
@click.option(
    "-o",
    "--output",
    required=True,
    type=PATH,
    help="The folder for pipeline.toml, its kernels, weights and samples, and the trace. "
    "Or NAME.tflite, to compile that too; the folder is then NAME.recording.",
)
@click.option("--runs", callback=parse_runs, metavar="2,4-6,9-", help="Use only these runs.")
@click.option(
    "--routine",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Which repeated sequence of dispatches to take. 1 has the most dispatches in all.",
)
@names_option("--input", "inputs", "Make this buffer or uniform field an input.")
@names_option("--constant", "constants", "Keep this buffer, field or indirect dispatch as it was.")
@names_option("--state", "state", "Carry this partly written buffer from run to run.")
@names_option("--result", "outputs", "Make this buffer an output, in place of the readbacks.")
@assignments_option(
    "--dynamic",
    "dynamic",
    Assignment("NAME=MAX", parse_maximum),
    "An integer uniform field is a model input, from 0 to MAX.",
)
@assignments_option(
    "--name",
    "names",
    Assignment("OLD=NEW", str.strip),
    "Rename an input, an output or a state. The other flags take the new name.",
)
@assignments_option(
    "--shape",
    "shapes",
    Assignment("NAME=D0,D1,...", parse_shape),
    "The shape of an input or output, in scalars. An axis may be `length` or `length+N`.",
)
@click.option("--browser", metavar="PATH", help="The Chromium or Chrome to use. Default: on PATH.")
@click.option(
    "--browser-flag",
    "flags",
    multiple=True,
    metavar="FLAG",
    help="One more flag for the browser, as in --browser-flag=--enable-features=Vulkan.",
)
@click.option("--headed", is_flag=True, help="Show the page, and record until it is closed.")
@click.option(
    "--idle",
    type=click.FloatRange(0, 1e6),
    default=BrowserSettings().idle,
    show_default=True,
    metavar="SECONDS",
    help="Stop when the page has not used WebGPU or fetched anything for this long.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="SECONDS",
    help=f"Stop a page that is still running. Default: {HEADLESS_TIMEOUT:g}, unless --headed.",
)
@click.option(
    "--print-recorder",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=print_script,
    help="Print the JavaScript recorder, for your own page, Deno or Node, and exit.",
)
@console_options
def command(
    target: tuple[str, ...],
    output: Path,
    browser: str | None,
    flags: tuple[str, ...],
    headed: bool,
    idle: float,
    timeout: float | None,
    console: Console,
    **others: Any,
) -> None:
    """Record a WebGPU program as a manifest that `nxpu compile` takes.

    Give the URL of a page, or after `--` a program that uses wgpu or webgpu.h. It must run its
    network at least twice, on different inputs. Give a .nxtrace file to work out the manifest
    again with other flags. With `-o NAME.tflite`, the options of `nxpu compile` apply too.
    """
    from nxpu_cli.capture import recording

    choices = Choices(**{field.name: others.pop(field.name) for field in fields(Choices)})
    is_model = output.suffix == ".tflite" and not output.is_dir()
    folder = output.with_suffix(".recording") if is_model else output
    check_compile_options(others, is_model)
    recording.check_folder(folder)
    if len(target) == 1 and URL.match(target[0]):
        limit = timeout or (None if headed else HEADLESS_TIMEOUT)
        settings = BrowserSettings(browser, headed, idle, limit, flags)
        trace = trace_page(target[0], folder, settings, console)
    elif len(target) == 1 and Path(target[0]).suffix == TRACE_SUFFIX:
        trace = Path(target[0])
    else:
        trace = trace_program(target, folder)
    if trace != Path(target[0]):
        console.info(f"wrote {trace}; give it to `nxpu capture` to try other flags")
    for diagnostic in recording.write_recording(trace, folder, choices, console.progress):
        console.show(diagnostic)
    console.info(f"wrote {folder / recording.MANIFEST}")
    if is_model:
        loudness = {"quiet": console.verbosity < 0, "verbose": max(console.verbosity, 0)}
        given = {
            "paths": (folder / recording.MANIFEST,),
            "output": output,
            "format": console.format,
        }
        click.get_current_context().invoke(compile_command, **given, **loudness, **others)


def check_compile_options(options: Mapping[str, Any], is_model: bool) -> None:
    """Before the program is run, which may take long."""
    context = click.get_current_context()
    for param in COMPILE_OPTIONS if not is_model else ():
        if context.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{param.opts[-1]} is for a model: give -o NAME.tflite")
    if is_model:
        from lowering.compiler.request import request_from

        request_from(
            cast("Flags", {k: v for k, v in options.items() if k in Flags.__annotations__})
        )


def trace_page(url: str, folder: Path, settings: BrowserSettings, console: Console) -> Path:
    from nxpu_cli.capture.browser import record_page
    from nxpu_cli.capture.recording import keep_busiest, scratch_in

    with scratch_in(folder) as scratch:
        errors = record_page(url, scratch, settings, console.progress)
        if trace := keep_busiest(scratch, folder):
            return trace
    raise BadInput(
        f"{url} never used WebGPU" + (f"; the page threw: {errors[0]:.300}" if errors else ""),
        help="WebGPU needs https or localhost; if the page waits for a click use --headed, "
        "and if it starts late raise --idle",
    )


def trace_program(program: Sequence[str], folder: Path) -> Path:
    from nxpu_cli.capture.program import record_program
    from nxpu_cli.capture.recording import keep_busiest, scratch_in

    with scratch_in(folder) as scratch:
        obstacle = record_program(program, scratch)
        if trace := keep_busiest(scratch, folder):
            return trace
    raise BadInput(
        "the program never used WebGPU through the `wgpu` package or `webgpu.h`",
        help=obstacle
        or "Python's -E, -I and -S switch the recorder off; a library for `webgpu.h` must be a "
        "shared one, from 2025 or later",
    )


_OWN = {flag for param in command.params for flag in param.opts}
COMPILE_OPTIONS = [
    param
    for param in compile_command.params
    if isinstance(param, click.Option) and param.expose_value and _OWN.isdisjoint(param.opts)
]
command.params += COMPILE_OPTIONS
