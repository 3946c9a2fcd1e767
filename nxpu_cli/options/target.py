"""The options that say what a model is for: its precision and its devices."""

from __future__ import annotations

from fractions import Fraction
from typing import get_args

import click

from lowering.quantize.settings import PictureLayout
from nxpu_cli.options.common import PATH, choice_option, names_option, options


def _fraction(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ArithmeticError):
        raise ValueError(f"'{text}' is not a number such as 0.5 or 1/255") from None


def _fractions(text: str) -> list[float]:
    return [_fraction(each) for each in text.split(",")]


precision_options = options(
    choice_option(
        "--precision",
        "f16, int8-weights and int4-weights shrink the weights. int8 and int16x8 make the "
        "whole model integer, and need --calibration.",
    ),
    click.option(
        "--io",
        "float_io",
        type=click.Choice(["model", "float"]),
        default="model",
        show_default=True,
        callback=lambda _, __, choice: choice == "float",
        help="float gives f32 inputs and outputs, whatever is inside.",
    ),
    click.option(
        "--calibration",
        type=PATH,
        help="An .npz file or a folder of .npy files, with one array for each input whose first "
        "axis counts samples; or a folder of pictures.",
    ),
    choice_option("--calibration-method", "How a tensor's range is found from its samples."),
    click.option(
        "--picture-scale",
        type=_fraction,
        metavar="NUMBER",
        help="Multiplies the pictures' pixels, which run from 0 to 255. Often 1/255.",
    ),
    click.option(
        "--picture-mean", type=_fractions, metavar="R,G,B", help="Then subtracted from them."
    ),
    click.option("--picture-std", type=_fractions, metavar="R,G,B", help="Then divides them."),
    click.option(
        "--picture-size",
        type=lambda text: [int(side) for side in text.lower().replace(",", "x").split("x")],
        metavar="WxH",
        help="The size that pictures are cut and scaled to, if the input's shape does not tell it.",
    ),
    click.option(
        "--picture-layout",
        type=click.Choice(get_args(PictureLayout)),
        help="The order of their channels, and whether that axis is the last or the first.",
    ),
    click.option(
        "--target-snr",
        type=float,
        metavar="DB",
        help="Give each op the cheapest of int4, int8 and int16 that reaches this signal-to-noise "
        "ratio, and write the choice to precision_plan.json.",
    ),
    click.option(
        "--precision-plan", type=PATH, metavar="FILE", help="Take each op's types from such a file."
    ),
    click.option(
        "--split-outputs",
        is_flag=True,
        help="Give the parts of an output that differ much in size, such as boxes and scores, an "
        "output and a scale each.",
    ),
    click.option(
        "--min-snr",
        type=float,
        metavar="DB",
        help="Fail if an output's signal-to-noise ratio against the float model is lower. "
        "Default: 10.",
    ),
    names_option(
        "--keep-float",
        "keep_float",
        "Leave this step (by entry point or number) or buffer in float. May be repeated.",
    ),
)

device_options = options(
    click.option(
        "--device",
        "devices",
        multiple=True,
        metavar="A,B,...",
        help="Device profiles in order of priority, by name or file. `nxpu devices` lists them.",
    ),
    names_option("--unavailable", "unavailable", "Plan as if this device were switched off."),
    click.option(
        "--require-npu",
        is_flag=True,
        help="Fail, naming each op and reason, if any op is not on an NPU.",
    ),
)
