"""Compiles a model ahead of time with a vendor's plugin for LiteRT, and the user's own SDK.

A `config` is `VENDOR@SOC`, such as `qualcomm@SM8750`. Each SDK release goes with certain releases
of LiteRT, so the compile may run in another Python environment than nxpu's.
"""

from __future__ import annotations

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from grammar.diagnostics import BadInput
from lowering.runtimes.outcome import Absent, Outcome, Refused, Runs

TIMEOUT_SECONDS = 3600
PYTHON_VARIABLE = "NXPU_AOT_PYTHON"
# Where LiteRT looks for an SDK, besides the package `ai-edge-litert-sdk-VENDOR`.
SDK_VARIABLES = {"qualcomm": ("QAIRT_LIB_PATH", "QNN_SDK_ROOT")}

_CONFIG = re.compile(r"([a-z_]+)@([A-Za-z0-9_]+)")
_NO_PLUGIN = "Loaded 0 plugins"
# LiteRT calls it a failure when the plugin takes no op at all.
_NOTHING_TAKEN, _SOMETHING_TAKEN = "selected 0 ops", re.compile(r"selected [1-9]")
_COMPLAINT = re.compile(r"(?:<E>|^ERROR: \[.*?\]) +(\S.*)", re.M)


def require_sdk(config: str) -> tuple[str, str]:
    """The vendor and the SoC. Fails early, before a long compile, if there is no SDK to try."""
    if not (parts := _CONFIG.fullmatch(config)):
        raise BadInput(f"`{config}` is not a vendor and a SoC", help="write qualcomm@SM8750")
    vendor, soc = parts.groups()
    variables = (*SDK_VARIABLES.get(vendor, ()), PYTHON_VARIABLE)
    package = f"ai_edge_litert_sdk_{vendor}"
    if not any(map(os.environ.get, variables)) and not importlib.util.find_spec(package):
        raise Absent(
            f"no SDK from {vendor} was found",
            help=f"pip install {package.replace('_', '-')}, or set {' or '.join(variables)}",
        )
    return vendor, soc


def compile_ahead(config: str, model: bytes) -> bytes:
    try:
        compiled = attempt(config, model, []).compiled
    except Refused as refusal:
        raise Refused(f"the compiler for {config} refuses the model: {refusal}") from None
    if compiled is None or compiled is model:
        raise Refused(f"the compiler for {config} takes no op of the model")
    return compiled


def attempt(config: str, model: bytes, runs: Runs) -> Outcome:
    python = os.environ.get(PYTHON_VARIABLE) or sys.executable
    command = [python, "-P", str(Path(__file__).with_name("aot_child.py")), *require_sdk(config)]
    with tempfile.TemporaryDirectory(prefix="nxpu-aot-") as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(model)
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                env=os.environ | {"TMPDIR": name},  # LiteRT leaves a plugin's log there
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
        except OSError as error:
            raise Absent(f"{PYTHON_VARIABLE} names {python}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise Refused(f"it did not finish in {TIMEOUT_SECONDS} seconds") from None
        release = done.stdout.partition("\n")[0]
        tool = f"the plugin of ai-edge-litert {release} for {config}"
        if not done.returncode:
            return Outcome(tool, compiled=(folder / "compiled.tflite").read_bytes())
        log = "".join(path.read_text(errors="replace") for path in folder.glob("*.error"))
    if _NOTHING_TAKEN in log and not _SOMETHING_TAKEN.search(log):
        return Outcome(tool, compiled=model)
    causes = [line for line in _COMPLAINT.findall(log) if "GraphHtpSettings" not in line]
    cause = causes[0] if causes else done.stderr.strip().rpartition("\n")[2]
    if not log or _NO_PLUGIN in log:
        raise Absent(
            f"LiteRT could not start its plugin for {config}: {cause}",
            help=f"{PYTHON_VARIABLE} may name a Python whose ai-edge-litert suits your SDK",
        )
    raise Refused(cause)
