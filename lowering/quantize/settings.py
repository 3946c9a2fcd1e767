"""What the user asked of this stage. Importable without NumPy, for `--help`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal, Protocol

from grammar.frozen import frozen

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np

    from lowering.quantize.plan_file import PrecisionPlan

Precision = Literal["keep", "f16", "int8-weights", "int4-weights", "int8", "int16x8"]
Method = Literal["auto", "minmax", "percentile", "kl-divergence", "mse"]
PictureLayout = Literal["rgb-last", "rgb-first", "bgr-last", "bgr-first"]


class SampleArray(Protocol):
    """Samples of one input along the first axis, readable many times. An ndarray is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __iter__(self) -> Iterator[np.ndarray]: ...


@frozen
class Pictures:
    """Files whose pixels become (pixel * scale - mean) / std. `size` is a width and a height."""

    files: tuple[Path, ...]
    scale: float | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    size: tuple[int, ...] | None = None
    layout: PictureLayout | None = None


@frozen
class Settings:
    """One field for each command-line option. `float_io` is `--io float`."""

    precision: Precision = "keep"
    float_io: bool = False
    calibration: Mapping[str, SampleArray] | None = None
    pictures: Pictures | None = None
    method: Method = "auto"
    min_snr: float | None = None
    keep_float: tuple[str, ...] = ()
    target_snr: float | None = None
    plan: PrecisionPlan | None = None
    split_outputs: bool = False

    @property
    def changes_model(self) -> bool:
        return self.precision != "keep" or self.float_io

    @property
    def fixes_sizes(self) -> bool:
        """Ranges hold at one size only, and packed weights may bring a RESHAPE."""
        return self.precision not in ("keep", "f16")

    @property
    def needs_calibration(self) -> bool:
        return self.precision in ("int8", "int16x8")

    @property
    def is_mixed(self) -> bool:
        """Whether each op has a precision of its own."""
        return self.target_snr is not None or self.plan is not None

    @property
    def may_use_int4(self) -> bool:
        return self.precision == "int4-weights" or self.is_mixed

    @property
    def is_all_integer(self) -> bool:
        return self.needs_calibration and not self.keep_float
