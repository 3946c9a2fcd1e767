"""How a model is to be made, apart from the launch of its kernels. Importable without NumPy."""

from __future__ import annotations

from dataclasses import field
from typing import TYPE_CHECKING, Literal

from grammar.frozen import frozen
from lowering.language.settings import Language
from lowering.quantize.settings import Settings

if TYPE_CHECKING:
    from lowering.devices.targets import Targets

Verify = Literal["run", "load", "none"]
Runtime = Literal["litert", "tensorflow"]
Reference = Literal["builtin", "wgpu"]


@frozen
class Options:
    """`per_op_error` also measures how much each op loses to quantization.

    Mixed precision keeps to the types that `targets` take, and `vela_targets`.
    """

    symbolic_dim: int = 1
    fuse_entries: bool = True
    channels_last: tuple[str, ...] = ()
    require_native: bool = False
    precision: Settings = field(default_factory=Settings)
    targets: Targets | None = None
    vela: str | None = None
    vela_targets: Targets | None = None
    verify: Verify = "run"
    runtime: Runtime = "litert"
    reference: Reference = "builtin"
    per_op_error: bool = False
    language: Language | None = None
