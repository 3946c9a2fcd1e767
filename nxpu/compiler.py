"""What `nxpu compile` does, as a function."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from grammar.diagnostics import BadInput, Diagnostic
from grammar.limits import recursion_room
from lowering.launch.given import EVERY_ENTRY
from lowering.launch.manifest import Source
from lowering.link.listener import Collector
from lowering.options import Options, Reference, Runtime, Verify
from lowering.quantize.settings import Method, Precision, SampleArray, Settings
from nxpu.pipeline import Param, Pipeline
from nxpu_cli.compiling.build import Extras, build, plan, targets_from
from nxpu_cli.compiling.inputs import FilePath, Input, launch_from
from nxpu_cli.files import write_all
from nxpu_cli.reports.json_report import report

Compilable = FilePath | Source | Pipeline


@dataclass(frozen=True, slots=True)
class Result:
    """`files` are those that the command would write, by name. `report` is its JSON report."""

    files: Mapping[str, bytes]
    diagnostics: tuple[Diagnostic, ...]
    report: Mapping[str, Any]

    @property
    def model(self) -> bytes:
        """The `.tflite` file, if there is just one model."""
        names = dict.fromkeys(model["file"] for model in self.report["models"])
        if len(names) != 1:
            raise ValueError(f"there are several models: take one of {list(names)} from `files`")
        return self.files[next(iter(names))]

    def write(self, folder: FilePath = ".") -> None:
        """Write all of `files`, or none."""
        write_all({Path(folder, name): data for name, data in self.files.items()})


def compile(
    *inputs: Compilable,
    params: Mapping[str, Param] | None = None,
    overrides: Mapping[str, float] | None = None,
    dispatch: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    symbolic_dim: int = 1,
    entries: Sequence[str] = (),
    fuse: bool = True,
    inout: Sequence[str] = (),
    dynamic: Mapping[str, int] | None = None,
    channels_last: Sequence[str] = (),
    subgroup_size: int | None = None,
    weights: FilePath | Mapping[str, Any] | None = None,
    defines: Mapping[str, str] | None = None,
    include: Sequence[FilePath] = (),
    precision: Precision = "keep",
    float_io: bool = False,
    calibration: FilePath | Mapping[str, SampleArray] | None = None,
    calibration_method: Method = "minmax",
    min_snr: float | None = None,
    keep_float: Sequence[str] = (),
    devices: Sequence[str] = (),
    unavailable: Sequence[str] = (),
    require_npu: bool = False,
    require_native: bool = False,
    split: bool = False,
    vela: str | None = None,
    verify: Verify = "run",
    runtime: Runtime = "litert",
    reference: Reference = "builtin",
) -> Result:
    """Compile kernel files, manifests, Sources or Pipelines. Each keyword is a command-line flag.

    Nothing is printed or written. A refusal is a CompileError, whose `diagnostic` has the place.
    """
    if not inputs:
        raise TypeError("compile() needs at least one input")
    _require_among(
        precision=(precision, Precision),
        calibration_method=(calibration_method, Method),
        verify=(verify, Verify),
        runtime=(runtime, Runtime),
        reference=(reference, Reference),
    )
    if isinstance(calibration, str | os.PathLike):
        from nxpu_cli.compiling.calibration import open_samples

        calibration = open_samples(Path(calibration))
    if dispatch is not None and not isinstance(dispatch, Mapping):
        dispatch = {EVERY_ENTRY: dispatch}
    launch = launch_from(
        params=params or {},
        weights=[] if weights is None else [weights],
        overrides=overrides or {},
        dispatch={name: _counts(name, counts) for name, counts in (dispatch or {}).items()},
        shapes={name: _counts(name, shape) for name, shape in (shapes or {}).items()},
        entries=_names(entries),
        inout=_names(inout),
        dynamic=dynamic or {},
        subgroup_size=subgroup_size,
        defines={name: str(value) for name, value in (defines or {}).items()},
        include=tuple(map(Path, include)),
    )
    options = Options(
        symbolic_dim,
        fuse,
        _names(channels_last),
        require_native,
        Settings(precision, float_io, calibration, calibration_method, min_snr, _names(keep_float)),
        targets_from(_names(devices), _names(unavailable), require_npu, split),
        verify,
        runtime,
        reference,
    )
    heard = Collector()
    with recursion_room():
        planned = plan([_input(each) for each in inputs], launch, options, heard)
        models = build(planned, options, Extras(split, vela), heard)
    files = {path.name: data for built in models for path, data in built.files(Path()).items()}
    return Result(files, tuple(heard.seen), report(models, heard.seen, verify))


def _input(each: Compilable) -> Input:
    if isinstance(each, Pipeline):
        return each._manifest()
    return each if isinstance(each, Source) else Path(each)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _counts(name: str, counts: Sequence[int]) -> tuple[int, ...]:
    if not all(count == int(count) >= 1 for count in counts):
        raise BadInput(f"{name or 'dispatch'}: {list(counts)} are not all whole and at least 1")
    return tuple(map(int, counts))


def _require_among(**choices: tuple[str, Any]) -> None:
    for keyword, (value, kind) in choices.items():
        if value not in get_args(kind):
            raise ValueError(f"{keyword} is {value!r}, but must be one of {get_args(kind)}")
