"""A user's flags, checked, with the files that they name opened, in the form the stages take."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.compiler.flags import Flags, Weights, WrongUsage, check_flags, whole
from lowering.compiler.options import Options
from lowering.language.settings import Language
from lowering.launch.files.arrays import Stored, in_memory, open_arrays
from lowering.launch.given import EVERY_ENTRY, Launch
from lowering.launch.tables import Table
from lowering.launch.textures import read_samplers, read_textures
from lowering.launch.values import Value, as_values, read_values
from lowering.quantize.settings import Pictures, Settings

if TYPE_CHECKING:
    from lowering.devices.targets import Targets

MOST_AXES = 8


@frozen
class Request:
    """The last four ask for further files beside each model. `vela` and `aot` name chips."""

    launch: Launch
    options: Options
    split: bool = False
    vela: str | None = None
    aot: str | None = None
    c_source: bool = False


def request_from(flags: Flags, *, per_op_error: bool = False) -> Request:
    check_flags(flags)
    if (vela := flags.get("vela")) is not None:
        from lowering.runtimes.vela import require_vela

        require_vela(vela)
    if (aot := flags.get("aot")) is not None:
        from lowering.runtimes.aot import require_sdk

        require_sdk(aot)
    options = Options(
        symbolic_dim=whole("--symbolic-dim", flags.get("symbolic_dim", 1), least=0),
        fuse_entries=flags.get("fuse", True),
        channels_last=_listed(flags.get("channels_last")),
        require_native=flags.get("require_native", False),
        precision=_precision(flags),
        targets=_targets(flags),
        vela=vela,
        verify=flags.get("verify", "run"),
        runtime=flags.get("runtime", "litert"),
        reference=flags.get("reference", "builtin"),
        per_op_error=per_op_error,
        language=_language(flags),
    )
    if options.precision.target_snr is not None or options.precision.is_all_integer:
        options = replace(options, vela_targets=_vela_targets(vela))
    launch = _launch(flags)
    if options.precision.is_all_integer:  # an integer tensor cannot hold a NaN
        launch = replace(launch, assume_finite=True)
    return Request(
        launch, options, flags.get("split", False), vela, aot, flags.get("c_source", False)
    )


def _language(flags: Flags) -> Language | None:
    prefill, chat, vocabulary = flags.get("prefill"), flags.get("chat"), None
    if prefill is None and chat is None:
        return None
    if chat is not None:
        from lowering.language.bundle import require_builder
        from lowering.language.vocabulary import open_vocabulary

        require_builder()
        vocabulary = open_vocabulary(Path(chat))
    lengths = () if prefill == "any" else tuple(whole("--prefill", n) for n in _listed(prefill))
    return Language(lengths, flags.get("roles") or {}, vocabulary)


def _targets(flags: Flags) -> Targets | None:
    """None if nothing asks for a placement."""
    devices = _listed(flags.get("devices")) or _implied_devices(flags)
    unavailable = _listed(flags.get("unavailable"))
    require_npu, split = flags.get("require_npu", False), flags.get("split", False)
    if not (devices or unavailable or require_npu or split):
        return None
    from lowering.devices.targets import resolve_targets

    return resolve_targets(map(os.fspath, devices), unavailable, require_npu, split)


def _implied_devices(flags: Flags) -> tuple[str, ...]:
    """A file for a device is made from a model that was fitted to it."""
    if aot := flags.get("aot"):
        from lowering.devices.profile_file import builtin_names, load_profile

        vendor, _, soc = aot.partition("@")
        if vendor in builtin_names():
            return (aot if soc in load_profile(vendor).levels else vendor,)
    if flags.get("c_source"):
        return ((flags.get("vela") or "").rpartition("-")[0] or "micro",)
    return ()


def _vela_targets(config: str | None) -> Targets | None:
    """The profile of Vela's accelerator, for mixed precision and the choice of forms to keep to."""
    if config is None:
        return None
    from lowering.devices.targets import resolve_targets

    return resolve_targets([config.rpartition("-")[0]])


def _precision(flags: Flags) -> Settings:
    calibration, files, plan = flags.get("calibration"), tuple[Path, ...](), None
    if isinstance(calibration, str | os.PathLike):
        from lowering.compiler.calibration import open_samples, picture_files

        source = Path(calibration)
        calibration, files = open_samples(source), picture_files(source)
    if (path := flags.get("precision_plan")) is not None:
        from lowering.quantize.plan_file import read_plan

        plan = read_plan(Path(path))
    return Settings(
        precision=flags.get("precision", "keep"),
        float_io=flags.get("float_io", False),
        calibration=calibration,
        pictures=_pictures(flags, files),
        method=flags.get("calibration_method", "auto"),
        min_snr=flags.get("min_snr"),
        keep_float=_listed(flags.get("keep_float")),
        target_snr=flags.get("target_snr"),
        plan=plan,
        split_outputs=flags.get("split_outputs", False),
    )


def _pictures(flags: Flags, files: tuple[Path, ...]) -> Pictures | None:
    if not files:
        for name, value in flags.items():
            if name.startswith("picture_") and value is not None:
                option = f"--{name.replace('_', '-')}"
                raise WrongUsage(f"{option} needs a folder of pictures in --calibration")
        return None
    scale, size = flags.get("picture_scale"), _listed(flags.get("picture_size"))
    mean = _listed(flags.get("picture_mean")) or (0.0,)
    std = _listed(flags.get("picture_std")) or (1.0,)
    if not all(map(math.isfinite, (scale or 0, *mean, *std))) or 0 in (scale, *std):
        raise WrongUsage(
            "a picture's scale, mean and std must be finite, and only the mean may be 0"
        )
    if len(size) > 2:
        raise WrongUsage("--picture-size takes a width and a height")
    sides = tuple(whole("--picture-size", side) for side in (*size, *size)[:2])
    return Pictures(files, scale, mean, std, sides or None, flags.get("picture_layout"))


def _launch(flags: Flags) -> Launch:
    dispatch = flags.get("dispatch")
    if dispatch is not None and not isinstance(dispatch, Mapping):
        dispatch = {EVERY_ENTRY: _listed(dispatch)}
    maxima, defines = flags.get("dynamic") or {}, flags.get("defines") or {}
    return Launch(
        params=_params(flags),
        overrides=flags.get("overrides") or {},
        dispatch=_counts("--dispatch", dispatch or {}, most=3),
        shapes=_counts("--shape", flags.get("shapes") or {}, most=MOST_AXES),
        textures=read_textures(Table(flags.get("textures") or {}, "", label="--texture")),
        samplers=read_samplers(Table(flags.get("samplers") or {}, "", label="--sampler")),
        entries=_listed(flags.get("entries")),
        inout=_listed(flags.get("inout")),
        dynamic={name: whole("--dynamic", most, least=0) for name, most in maxima.items()},
        weights=_weights(_listed(flags.get("weights"))),
        subgroup_size=flags.get("subgroup_size"),
        assume_finite=flags.get("assume_finite", False),
        defines={name: _macro(value) for name, value in defines.items()},
        include=tuple(map(Path, _listed(flags.get("include")))),
    )


def _params(flags: Flags) -> dict[str, Value]:
    """A value that is given directly wins over one in a file."""
    values: dict[str, Value] = {}
    for path in _listed(flags.get("params_files")):
        values |= read_values(Path(path))
    return values | as_values(flags.get("params") or {})


def _weights(sources: Iterable[Weights]) -> dict[str, Stored]:
    weights: dict[str, Stored] = {}
    for source in sources:
        if isinstance(source, Mapping):
            weights |= {name: in_memory(name, array) for name, array in source.items()}
        elif arrays := open_arrays(Path(source)):
            weights |= arrays
        else:
            raise BadInput(f"{source} holds no arrays", help="name its files NAME.bin or NAME.npy")
    return weights


def _macro(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _counts(option: str, by_name: Mapping[str, Any], most: int) -> dict[str, tuple[int, ...]]:
    counts = {}
    for name, numbers in by_name.items():
        counts[name] = tuple(whole(option, number) for number in _listed(numbers))
        if len(counts[name]) > most:
            raise WrongUsage(f"{option} takes at most {most} numbers")
    return counts


def _listed(items: Any) -> tuple[Any, ...]:
    """A Python caller may give one item in place of a list."""
    if items is None:
        return ()
    is_one = isinstance(items, str | Mapping) or not isinstance(items, Iterable)
    return (items,) if is_one else tuple(items)
