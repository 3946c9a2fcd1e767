"""The options that say what a model is for: its precision and its devices."""

from __future__ import annotations

import click

from nxpu_cli.options.common import PATH, choice_option, names_option, options

precision_options = options(
    choice_option(
        "--precision",
        "f16 and int8-weights shrink the weights. int8 and int16x8 make the whole model "
        "integer, and need --calibration.",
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
        help="An .npz file or a folder of .npy files: one array for each input, whose first axis "
        "counts samples.",
    ),
    choice_option("--calibration-method", "How a tensor's range is found from its samples."),
    click.option(
        "--min-snr",
        type=float,
        metavar="DB",
        help="Fail if an output's signal-to-noise ratio against the float model is lower.",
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
