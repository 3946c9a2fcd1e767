"""Options that several commands share. Importable without NumPy, for `--help`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from grammar.diagnostics import BadInput
from lowering.launch.values import Number, parse_numbers
from lowering.options import Reference, Runtime
from nxpu_cli.console import FORMATS, Console

Command = Callable[..., Any]
PATH = click.Path(path_type=Path, readable=False)


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several, which `--help` lists in this order."""
    return lambda command: functools.reduce(lambda c, add: add(c), reversed(decorators), command)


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
        try:
            return name.strip(), self.read(text)
        except BadInput as error:
            self.fail(f"{value}: {error}", param, ctx)


def _one(text: str) -> Number:
    numbers = parse_numbers(text)
    if len(numbers) != 1:
        raise BadInput("expected one number")
    return numbers[0]


def _counts(text: str, least: int = 1, most_counts: int = 8) -> tuple[int, ...]:
    numbers = parse_numbers(text)
    if len(numbers) > most_counts:
        raise BadInput(f"expected at most {most_counts} number{'s' * (most_counts > 1)}")
    if not all(type(number) is int and least <= number < 1 << 31 for number in numbers):
        raise BadInput(f"expected whole numbers from {least} to {(1 << 31) - 1}")
    return tuple(map(int, numbers))


def _layout(text: str) -> str:
    if text.strip().lower() != "nhwc":
        raise BadInput("the only layout is nhwc")
    return "nhwc"


def _assignments(flag: str, name: str, kind: Assignment, help: str) -> Callable[[Command], Command]:
    def by_name(_: object, __: object, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        return dict(pairs)

    return click.option(flag, name, type=kind, multiple=True, callback=by_name, help=help)


def _defines(_: object, __: object, words: Sequence[str]) -> dict[str, str]:
    pairs = [word.partition("=") for word in words]
    if not all(name.isidentifier() for name, _, _ in pairs):
        raise click.BadParameter("expected NAME or NAME=VALUE")
    return {name: value for name, _, value in pairs}


def _subgroup_size(_: object, __: object, size: int | None) -> int | None:
    if size is not None and size & (size - 1):
        raise click.BadParameter("it must be a power of two")
    return size


template_options = options(
    click.option(
        "-D",
        "defines",
        multiple=True,
        metavar="NAME[=VALUE]",
        callback=_defines,
        help="Define a macro or placeholder of a template.",
    ),
    click.option(
        "-I", "include", multiple=True, type=PATH, metavar="DIR", help="Look here for #include."
    ),
)

launch_options = options(
    _assignments(
        "--param",
        "params",
        Assignment("NAME=VALUE", parse_numbers),
        "A uniform field, by any tail of its path. Vectors and arrays are comma lists.",
    ),
    click.option(
        "--params",
        "params_files",
        multiple=True,
        type=PATH,
        metavar="FILE",
        help="Uniform fields from a JSON or TOML file.",
    ),
    _assignments(
        "--override", "overrides", Assignment("NAME=VALUE", _one), "An override, by name or @id."
    ),
    _assignments(
        "--dispatch",
        "dispatch",
        Assignment("[ENTRY=]X[,Y[,Z]]", functools.partial(_counts, most_counts=3), False),
        "Workgroup counts. Default: the fewest that cover the kernel's bounds checks.",
    ),
    _assignments(
        "--shape", "shapes", Assignment("NAME=D0,D1,...", _counts), "A buffer's shape, in scalars."
    ),
    click.option(
        "--symbolic-dim",
        type=click.IntRange(0, (1 << 31) - 1),
        default=1,
        metavar="N",
        help="The extent of every size left unsaid. Default: 1.",
    ),
    click.option(
        "--entry",
        "entries",
        multiple=True,
        metavar="NAME",
        help="Compile this entry point. Repeated: these, in this order, as one model.",
    ),
    click.option(
        "--inout",
        multiple=True,
        metavar="NAME",
        help="This buffer keeps the elements that are not written, so it is an input too.",
    ),
    _assignments(
        "--dynamic",
        "dynamic",
        Assignment("NAME=MAX", lambda text: _counts(text, 0, 1)[0]),
        "This uniform stays a model input, from 0 to MAX, though it shapes indices or loops.",
    ),
    _assignments(
        "--layout",
        "layout",
        Assignment("NAME=nhwc", _layout),
        "This 4-D input or output is channels-last in the model.",
    ),
    click.option(
        "--subgroup-size",
        type=click.IntRange(1, 128),
        callback=_subgroup_size,
        metavar="N",
        help="For a kernel whose result depends on it.",
    ),
    click.option(
        "--weights",
        multiple=True,
        type=PATH,
        help="Buffer contents to bake in: a folder of NAME.bin or NAME.npy, one such file, "
        "or an .npz, .safetensors or .gguf file.",
    ),
    template_options,
)

runtime_option = click.option(
    "--runtime",
    type=click.Choice(get_args(Runtime)),
    default="litert",
    show_default=True,
    help="The interpreter that runs the model.",
)

reference_option = click.option(
    "--reference",
    type=click.Choice(get_args(Reference)),
    default="builtin",
    show_default=True,
    help="What runs the kernel, for comparison.",
)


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


def console_options(command: Command) -> Command:
    """Gives the command the argument `console`."""

    @functools.wraps(command)
    def with_console(*arguments: Any, format: str, quiet: bool, verbose: int, **others: Any) -> Any:
        console = click.get_current_context().ensure_object(Console)
        console.format, console.verbosity = format, -1 if quiet else verbose
        return command(*arguments, console=console, **others)

    return options(
        click.option(
            "--format",
            type=click.Choice(FORMATS),
            default="text",
            show_default=True,
            help="How diagnostics are printed.",
        ),
        click.option("-q", "--quiet", is_flag=True, help="Print errors only."),
        click.option("-v", "--verbose", count=True, help="Say more. Twice: also show tracebacks."),
    )(with_console)
