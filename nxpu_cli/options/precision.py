"""The options that choose a model's precision. Importable without NumPy, for `--help`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from lowering.quantize.settings import Method, Precision, Settings

OPTIONS = (
    click.option(
        "--precision",
        type=click.Choice(get_args(Precision)),
        default="keep",
        show_default=True,
        help="f16 and int8-weights shrink the weights. int8 and int16x8 make the whole model "
        "integer, and need --calibration.",
    ),
    click.option(
        "--io",
        "port_type",
        type=click.Choice(["model", "float"]),
        default="model",
        show_default=True,
        help="float gives f32 inputs and outputs, whatever is inside.",
    ),
    click.option(
        "--calibration",
        type=click.Path(path_type=Path),
        help="An .npz file or a folder of .npy files: one array for each input, whose first axis "
        "counts samples.",
    ),
    click.option(
        "--calibration-method",
        type=click.Choice(get_args(Method)),
        default="minmax",
        show_default=True,
        help="How a tensor's range is found from its samples.",
    ),
    click.option(
        "--min-snr",
        type=float,
        metavar="DB",
        help="Fail if an output's signal-to-noise ratio against the float model is lower.",
    ),
    click.option(
        "--keep-float",
        multiple=True,
        metavar="NAME",
        help="Leave this step (by entry point or number) or buffer in float. May be repeated.",
    ),
    click.option(
        "--vela",
        metavar="CONFIG",
        help="Also compile with Arm's Vela for this accelerator, such as ethos-u55-128.",
    ),
)


def precision_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command the arguments `precision`, a `Settings`, and `vela`."""

    @functools.wraps(command)
    def with_settings(
        *arguments: Any,
        precision: Precision,
        port_type: str,
        calibration: Path | None,
        calibration_method: Method,
        min_snr: float | None,
        keep_float: tuple[str, ...],
        **others: Any,
    ) -> Any:
        _check_usage(precision, calibration, min_snr, keep_float)
        samples = None
        if calibration is not None:
            from nxpu_cli.compiling.calibration import open_samples

            samples = open_samples(calibration)
        if others["vela"] is not None:
            from nxpu_cli.running.vela import require_vela

            require_vela(others["vela"])
        settings = Settings(
            precision, port_type == "float", samples, calibration_method, min_snr, keep_float
        )
        return command(*arguments, precision=settings, **others)

    return functools.reduce(lambda inner, option: option(inner), reversed(OPTIONS), with_settings)


def _check_usage(
    precision: Precision, calibration: Path | None, min_snr: float | None, kept: tuple[str, ...]
) -> None:
    if min_snr is not None and not math.isfinite(min_snr):
        raise click.BadParameter("it must be a finite number", param_hint="--min-snr")
    given = {"--calibration": calibration, "--min-snr": min_snr, "--keep-float": kept or None}
    for option, value in given.items():
        if value is not None and precision == "keep":
            raise click.UsageError(f"{option} has no effect without --precision")
