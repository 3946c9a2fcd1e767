"""What the user asked of this stage. Importable without NumPy, for `--help`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    import numpy as np

Precision = Literal["keep", "f16", "int8-weights", "int8", "int16x8"]
Method = Literal["minmax", "percentile", "kl-divergence", "mse"]


class SampleArray(Protocol):
    """Samples of one input along the first axis, readable many times. An ndarray is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __iter__(self) -> Iterator[np.ndarray]: ...


@dataclass(frozen=True, slots=True)
class Settings:
    """One field for each command-line option. `float_io` is `--io float`."""

    precision: Precision = "keep"
    float_io: bool = False
    calibration: Mapping[str, SampleArray] | None = None
    method: Method = "minmax"
    min_snr: float | None = None
    keep_float: tuple[str, ...] = ()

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
    def is_all_integer(self) -> bool:
        return self.needs_calibration and not self.keep_float
