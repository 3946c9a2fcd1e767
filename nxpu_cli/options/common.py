"""The kinds of option, and the options of running and printing that several commands take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from grammar.diagnostics import BadInput
from lowering.compiler.flags import CHOICES
from lowering.launch.values import Number, parse_numbers
from nxpu_cli.console import FORMATS, Console

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
PATH = click.Path(path_type=Path, readable=False)


def options(*decorators: Decorator) -> Decorator:
    """One decorator for several, which `--help` lists in this order."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def choice_option(flag: str, help: str) -> Decorator:
    """One of a flag's `CHOICES`, the first by default."""
    choices = CHOICES[flag.removeprefix("--").replace("-", "_")]
    return click.option(
        flag, type=click.Choice(choices), default=choices[0], show_default=True, help=help
    )


def names_option(flag: str, name: str, help: str) -> Decorator:
    return click.option(flag, name, multiple=True, metavar="NAME", help=help)


class Assignment(click.ParamType):
    """`NAME=VALUE`, as a name and what `read` makes of the value."""

    def __init__(self, metavar: str, read: Callable[[str], Any], needs_name: bool = True) -> None:
        self.name = metavar
        self.read = read
        self.needs_name = needs_name

    def get_metavar(self, *_: Any, **__: Any) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name, _, text = value.rpartition("=")
        if self.needs_name and not name.strip():
            self.fail(f"expected {self.name}, found '{value}'", param, ctx)
        if "=" in name and ("," in name or " " in name):
            self.fail(f"'{value}' sets several names: repeat the option for each", param, ctx)
        try:
            return name.strip(), self.read(text)
        except BadInput as error:
            self.fail(f"{value}: {error}", param, ctx)


def assignments_option(flag: str, name: str, kind: Assignment, help: str) -> Decorator:
    def by_name(_: object, __: object, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        return dict(pairs)

    return click.option(flag, name, type=kind, multiple=True, callback=by_name, help=help)


def one_number(text: str) -> Number:
    numbers = parse_numbers(text)
    if len(numbers) != 1:
        raise BadInput("expected one number")
    return numbers[0]


runtime_option = choice_option("--runtime", "The interpreter that runs the model.")
reference_option = choice_option("--reference", "What runs the kernel, for comparison.")

inputs_option = click.option(
    "-i",
    "--input",
    "--inputs",
    "inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="Model inputs: an .npz file or a folder of NAME.npy, or one as NAME=FILE or NAME=NUMBER.",
)

signature_option = click.option(
    "--signature", metavar="NAME", help="The signature to use, in a model that has several."
)


def verbosity_options(command: Command) -> Command:
    """Gives the command the argument `console`."""

    @click.option("-q", "--quiet", is_flag=True, help="Print errors only.")
    @click.option("-v", "--verbose", count=True, help="Say more. Twice: also show tracebacks.")
    @functools.wraps(command)
    def with_console(*, quiet: bool, verbose: int, format: str = "text", **others: Any) -> Any:
        console = click.get_current_context().ensure_object(Console)
        console.format, console.verbosity = format, -1 if quiet else verbose
        return command(console=console, **others)

    return with_console


console_options = options(
    click.option(
        "--format",
        type=click.Choice(FORMATS),
        default="text",
        show_default=True,
        help="How messages are printed. With json, a listing is JSON too.",
    ),
    verbosity_options,
)
