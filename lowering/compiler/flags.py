"""What a user may ask of a compile: the command's options, and the keywords of `nxpu.compile`.

Importable without NumPy, for `--help`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypedDict, get_args

from grammar.diagnostics import BadInput
from lowering.compiler.options import Reference, Runtime, Verify
from lowering.quantize.settings import Method, Precision, SampleArray

FilePath = str | PathLike[str]
Weights = FilePath | Mapping[str, Any]
"""A file or folder of arrays, or arrays and `bytes` by name."""
Param = float | str | Sequence[float | str]
"""A number, the scalars of a vector or array, or the name of a dynamic value or model input."""

LARGEST_COUNT = (1 << 31) - 1
SUBGROUP_SIZES = tuple(1 << power for power in range(8))
CHOICES = {
    "precision": get_args(Precision),
    "calibration_method": get_args(Method),
    "verify": get_args(Verify),
    "runtime": get_args(Runtime),
    "reference": get_args(Reference),
}


class Flags(TypedDict, total=False):
    """Each may be left out. docs/python-api.md has the option that each stands for."""

    params: Mapping[str, Param] | None
    params_files: Sequence[FilePath]
    overrides: Mapping[str, float] | None
    dispatch: int | Sequence[int] | Mapping[str, Sequence[int]] | None
    shapes: Mapping[str, Sequence[int]] | None
    textures: Mapping[str, Mapping[str, Any]] | None
    samplers: Mapping[str, Mapping[str, Any]] | None
    symbolic_dim: int
    entries: Sequence[str]
    fuse: bool
    inout: Sequence[str]
    dynamic: Mapping[str, int] | None
    channels_last: Sequence[str]
    subgroup_size: int | None
    assume_finite: bool
    weights: Weights | Sequence[Weights] | None
    defines: Mapping[str, str | float] | None
    include: Sequence[FilePath]
    precision: Precision
    float_io: bool
    calibration: FilePath | Mapping[str, SampleArray] | None
    calibration_method: Method
    min_snr: float | None
    keep_float: Sequence[str]
    devices: Sequence[FilePath]
    unavailable: Sequence[str]
    require_npu: bool
    require_native: bool
    split: bool
    vela: str | None
    verify: Verify
    runtime: Runtime
    reference: Reference


class WrongUsage(BadInput, ValueError):
    """A flag that is wrong whatever the inputs are. The command exits with status 2."""


def check_flags(flags: Flags) -> None:
    for name, value in flags.items():
        if name not in Flags.__optional_keys__:
            raise TypeError(f"compile() got an unexpected keyword argument '{name}'")
        if name in CHOICES and value not in CHOICES[name]:
            raise WrongUsage(f"{name} is {value!r}, but must be one of {CHOICES[name]}")
    if flags.get("subgroup_size") not in (None, *SUBGROUP_SIZES):
        raise WrongUsage(f"--subgroup-size must be a power of two, up to {SUBGROUP_SIZES[-1]}")
    if not math.isfinite(flags.get("min_snr") or 0):
        raise WrongUsage("--min-snr must be a finite number")
    need_precision = {
        "--calibration": flags.get("calibration"),
        "--min-snr": flags.get("min_snr"),
        "--keep-float": flags.get("keep_float") or None,
    }
    for option, value in need_precision.items():
        if value is not None and flags.get("precision", "keep") == "keep":
            raise WrongUsage(f"{option} has no effect without --precision")


def whole(option: str, number: float, least: int = 1) -> int:
    """`number`, which `option` was given as a size or a count."""
    if not least <= number <= LARGEST_COUNT or number != int(number):
        raise WrongUsage(
            f"{option} takes whole numbers from {least} to {LARGEST_COUNT}, not {number}"
        )
    return int(number)
