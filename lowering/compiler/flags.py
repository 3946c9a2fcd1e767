"""What a user may ask of a compile: the command's options, and the keywords of `nxpu.compile`.

Importable without NumPy, for `--help`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict, get_args

from grammar.diagnostics import BadInput
from lowering.compiler.options import Reference, Runtime, Verify
from lowering.language.settings import Role
from lowering.quantize.settings import Method, PictureLayout, Precision, SampleArray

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
    "picture_layout": (None, *get_args(PictureLayout)),
    "verify": get_args(Verify),
    "runtime": get_args(Runtime),
    "reference": get_args(Reference),
}
# The precisions with which each flag does something.
PRECISIONS_FOR = {
    **dict.fromkeys(("calibration", "min_snr", "keep_float"), get_args(Precision)),
    **dict.fromkeys(
        ("target_snr", "precision_plan"), ("int8", "int16x8", "int8-weights", "int4-weights")
    ),
    "split_outputs": ("int8", "int16x8"),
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
    picture_scale: float | None
    picture_mean: float | Sequence[float] | None
    picture_std: float | Sequence[float] | None
    picture_size: int | Sequence[int] | None
    picture_layout: PictureLayout | None
    min_snr: float | None
    target_snr: float | None
    precision_plan: FilePath | None
    split_outputs: bool
    keep_float: Sequence[str]
    devices: Sequence[FilePath]
    unavailable: Sequence[str]
    require_npu: bool
    require_native: bool
    prefill: int | Sequence[int] | Literal["any"] | None
    chat: FilePath | None
    roles: Mapping[str, Role] | None
    split: bool
    vela: str | None
    aot: str | None
    c_source: bool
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
    _check_precision(flags)
    _check_language(flags)


def _check_language(flags: Flags) -> None:
    for name, role in (flags.get("roles") or {}).items():
        if role not in get_args(Role):
            raise WrongUsage(f"--role {name}={role}: the roles are {', '.join(get_args(Role))}")
    if isinstance(prefill := flags.get("prefill"), str) and prefill != "any":
        raise WrongUsage(f"prefill is {prefill!r}, but must be 'any' or lengths")
    if prefill is None and flags.get("chat") is None:
        if flags.get("roles"):
            raise WrongUsage("--role has no effect without --prefill or --chat")
    elif flags.get("precision") in ("int8", "int16x8") or flags.get("vela"):
        raise WrongUsage(
            "--prefill and --chat need float activations: give --precision int8-weights"
        )


def _check_precision(flags: Flags) -> None:
    def option(name: str) -> str:
        return f"--{name.replace('_', '-')}"

    for name, value in (("min_snr", flags.get("min_snr")), ("target_snr", flags.get("target_snr"))):
        if not math.isfinite(value or 0):
            raise WrongUsage(f"{option(name)} must be a finite number")
    given = {name for name, value in flags.items() if value is not None and value is not False}
    given -= set() if flags.get("keep_float") else {"keep_float"}
    precision = flags.get("precision", "keep")
    for name in sorted(given & PRECISIONS_FOR.keys()):
        if precision == "keep":
            raise WrongUsage(f"{option(name)} has no effect without --precision")
        if precision not in PRECISIONS_FOR[name]:
            raise WrongUsage(
                f"{option(name)} needs --precision {' or '.join(PRECISIONS_FOR[name])}"
            )
    if {"target_snr", "precision_plan"} <= given:
        raise WrongUsage(
            "--target-snr makes a plan and --precision-plan follows one: give only one"
        )


def whole(option: str, number: float, least: int = 1) -> int:
    """`number`, which `option` was given as a size or a count."""
    if not least <= number <= LARGEST_COUNT or number != int(number):
        raise WrongUsage(
            f"{option} takes whole numbers from {least} to {LARGEST_COUNT}, not {number}"
        )
    return int(number)
