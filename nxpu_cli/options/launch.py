"""The options that say what a host program would: values, sizes, dispatches and weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from grammar.diagnostics import BadInput
from lowering.launch.values import parse_numbers
from nxpu_cli.options.common import (
    PATH,
    Assignment,
    assignments_option,
    names_option,
    one_number,
    options,
)


def _defines(_: object, __: object, words: Sequence[str]) -> dict[str, str]:
    pairs = [word.partition("=") for word in words]
    if not all(name.isidentifier() for name, _, _ in pairs):
        raise click.BadParameter("expected NAME or NAME=VALUE")
    return {name: value for name, _, value in pairs}


def _layout(text: str) -> None:
    if text.strip().lower() != "nhwc":
        raise BadInput("the only layout is nhwc")


def _texture(text: str) -> dict[str, Any]:
    size, _, format_ = text.partition(",")
    if format_.strip().isdigit():
        raise BadInput("write the size as in 640x480")
    return {"size": size.split("x")} | ({"format": format_.strip()} if format_ else {})


def _sampler(text: str) -> dict[str, Any]:
    filter_, *modes = (word.strip() for word in text.split(","))
    return {"filter": filter_, "address": modes}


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
    assignments_option(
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
    assignments_option(
        "--override",
        "overrides",
        Assignment("NAME=VALUE", one_number),
        "An override, by name or @id.",
    ),
    assignments_option(
        "--dispatch",
        "dispatch",
        Assignment("[ENTRY=]X[,Y[,Z]]", parse_numbers, needs_name=False),
        "Workgroup counts. Default: the fewest that cover the kernel's bounds checks.",
    ),
    assignments_option(
        "--shape",
        "shapes",
        Assignment("NAME=D0,D1,...", parse_numbers),
        "A buffer's shape, in scalars.",
    ),
    assignments_option(
        "--texture",
        "textures",
        Assignment("NAME=WxH[xLAYERS][,FORMAT]", _texture),
        "A texture's size and format, as in 640x480,rgba8unorm.",
    ),
    assignments_option(
        "--sampler",
        "samplers",
        Assignment("NAME=FILTER[,ADDRESS...]", _sampler),
        "A sampler: nearest or linear, then clamp-to-edge, repeat or mirror-repeat.",
    ),
    click.option(
        "--symbolic-dim",
        default=1,
        metavar="N",
        help="The extent of every size left unsaid. Default: 1.",
    ),
    names_option(
        "--entry",
        "entries",
        "Compile this entry point. Repeated: these, in this order, as one model.",
    ),
    names_option(
        "--inout",
        "inout",
        "This buffer keeps the elements that are not written, so it is an input too.",
    ),
    assignments_option(
        "--dynamic",
        "dynamic",
        Assignment("NAME=MAX", one_number),
        "This uniform stays a model input, from 0 to MAX, though it shapes indices or loops.",
    ),
    click.option(
        "--layout",
        "channels_last",
        multiple=True,
        type=Assignment("NAME=nhwc", _layout),
        callback=lambda _, __, pairs: tuple(dict(pairs)),
        help="This 4-D input or output is channels-last in the model.",
    ),
    click.option(
        "--subgroup-size", type=int, metavar="N", help="For a kernel whose result depends on it."
    ),
    click.option(
        "--assume-finite",
        is_flag=True,
        help="Promise that every input, read or not, is finite and of ordinary size. "
        "Some graphs are then cheaper.",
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
