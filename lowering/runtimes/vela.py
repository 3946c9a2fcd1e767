"""Runs Vela, Arm's compiler for Ethos-U, and reads what it placed where."""

from __future__ import annotations

import csv
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput, CompileError, Diagnostic
from grammar.frozen import frozen
from lowering.runtimes.outcome import Outcome, Refused, Runs, installed

TIMEOUT_SECONDS = 1800
CONFIGURATION = re.compile(r"ethos-u\d+-\d+")
REFUSAL = re.compile(r"^Warning \(supported operators\) operator: ?(\w+).*\nReason: (.*)", re.M)
OVERSHOOT = re.compile(r"Failed to allocate tensors\. Memory used (\d+), limit (\d+)")
RETRIES = 3
# The default allocator searches for minutes on many small tensors, and moves no op. LinearAlloc
# reuses no memory, so with it a real network would overflow the cache of a U65 or U85.
QUICK_ALLOCATOR = ("--tensor-allocator", "Greedy")


@frozen
class VelaResult:
    """`refusals` are (op, reason). The cycles are Vela's estimate for the NPU's part alone.

    `retry_flags` are what Vela needed to succeed, if it failed without them.
    """

    config: str
    model: bytes
    cpu_operators: int
    npu_operators: int
    cycles: int
    milliseconds: float
    refusals: tuple[tuple[str, str], ...]
    retry_flags: tuple[str, ...] = ()

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        summary = (
            f"Vela for {self.config}: NPU operators {self.npu_operators}, "
            f"CPU operators {self.cpu_operators}, "
            f"an estimated {self.cycles} cycles ({self.milliseconds:.3g} ms)"
        )
        if self.retry_flags:
            summary += f"; it needed {' '.join(self.retry_flags)}"
        if not self.cpu_operators:
            return (Diagnostic("info", summary),)
        advice = "" if self.npu_operators else "Ethos-U runs only integers: see --precision int8"
        reasons = (
            Diagnostic("info", f"Vela leaves {count} {kind} on the CPU: {reason}")
            for (kind, reason), count in Counter(self.refusals).items()
        )
        return (Diagnostic("warning", summary, help=advice), *reasons)

    def as_json(self) -> dict[str, Any]:
        return {
            "config": self.config,
            "cpu_operators": self.cpu_operators,
            "npu_operators": self.npu_operators,
            "estimated_cycles": self.cycles,
            "estimated_ms": self.milliseconds,
            "refusals": [{"op": kind, "reason": reason} for kind, reason in self.refusals],
        }


def attempt(config: str, model: bytes, runs: Runs) -> Outcome:
    tool = installed("ethos-u-vela", "vela")
    try:
        result = run_vela(model, config, QUICK_ALLOCATOR)
    except CompileError as error:
        raise Refused(str(error)) from None
    return Outcome(tool, compiled=result.model, figures={"estimated_cycles": result.cycles})


def is_installed() -> bool:
    return importlib.util.find_spec("ethosu") is not None


def require_vela(config: str) -> None:
    """Fails early, before a long compile, on what would make `run_vela` fail."""
    if not CONFIGURATION.fullmatch(config):
        raise BadInput(
            f"`{config}` is not one of Vela's accelerator configurations",
            help="they are like ethos-u55-128, ethos-u65-256 and ethos-u85-256",
        )
    if not is_installed():
        raise BadInput("Arm's Vela compiler is not installed", help="pip install ethos-u-vela")


@lru_cache(maxsize=4)  # the final model is one that the search for fewer cycles has tried
def run_vela(model: bytes, config: str, flags: tuple[str, ...] = ()) -> VelaResult:
    """`flags` are further options of Vela's own."""
    require_vela(config)
    with tempfile.TemporaryDirectory(prefix="nxpu-vela-") as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(model)
        printed, retry_flags = _run_until_it_fits(folder, config, flags)
        try:
            (summary,) = folder.glob("model_summary_*.csv")
            (figures,) = csv.DictReader(summary.read_text().splitlines())
            counts = dict(re.findall(r"^(CPU|NPU) operators = (\d+)", printed, re.M))
            return VelaResult(
                config,
                (folder / "model_vela.tflite").read_bytes(),
                int(counts["CPU"]),
                int(counts["NPU"]),
                int(float(figures["cycles_total"])),
                float(figures["inference_time"]) * 1000,
                tuple(REFUSAL.findall(printed)),
                retry_flags,
            )
        except (OSError, KeyError, ValueError):
            raise CompileError(f"Vela gave no result: {_last_line(printed)}") from None


def _run_until_it_fits(
    folder: Path, config: str, flags: Sequence[str]
) -> tuple[str, tuple[str, ...]]:
    """Vela's schedule can overshoot the SRAM cache that it aimed at. It then has to aim lower."""
    retry_flags: tuple[str, ...] = ()
    for _ in range(RETRIES):
        try:
            return _run(folder, config, [*flags, *retry_flags]), retry_flags
        except CompileError as error:
            sizes = OVERSHOOT.search(str(error))
            used, limit = map(int, sizes.groups()) if sizes else (0, 0)
            target = limit - 2 * (used - limit)
            if not 0 < target < limit:
                raise
            retry_flags = ("--arena-cache-size", str(target))
    return _run(folder, config, [*flags, *retry_flags]), retry_flags


def _run(folder: Path, config: str, flags: Sequence[str]) -> str:
    command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir", "."]
    try:
        done = subprocess.run(
            [*command, "--accelerator-config", config, *flags],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"Vela did not finish in {TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        reason = _last_line(done.stderr or done.stdout)
        raise CompileError(f"Vela failed for {config} (exit status {done.returncode}): {reason}")
    return done.stdout


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
