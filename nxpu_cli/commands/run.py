"""`nxpu run`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lowering.files import write_all
from lowering.launch.files.reading import read_bytes
from nxpu_cli.console import Console
from nxpu_cli.options.common import (
    PATH,
    console_options,
    inputs_option,
    runtime_option,
    signature_option,
)

if TYPE_CHECKING:
    import numpy as np

    from lowering.runtimes.interpreter import Port


@click.command("run", short_help="Run a model, or a plan of several, on given inputs.")
@click.argument("path", type=PATH, metavar="MODEL_OR_PLAN")
@click.argument("more_inputs", nargs=-1, metavar="[INPUT]...")
@inputs_option
@click.option(
    "-o",
    "--output",
    type=PATH,
    default="outputs.npz",
    show_default=True,
    help="An .npz file, an .npy file if there is one output, or a folder for NAME.npy files.",
)
@click.option("--repeat", type=click.IntRange(1, 10**7), metavar="N", help="Also time N runs.")
@click.option("--threads", type=click.IntRange(1, 256), default=1, show_default=True)
@click.option("--no-xnnpack", is_flag=True, help="Use the interpreter's built-in kernels only.")
@signature_option
@runtime_option
@console_options
def command(
    path: Path,
    more_inputs: tuple[str, ...],
    inputs: tuple[str, ...],
    output: Path,
    repeat: int | None,
    no_xnnpack: bool,
    signature: str | None,
    console: Console,
    **settings: Any,
) -> None:
    """Run a .tflite model, or the plan.json that --split wrote, and write its outputs.

    Each INPUT is as for --input. Floats given for a quantized input are quantized.
    """
    from statistics import median

    from lowering.compiler.model import recorded_bounds
    from lowering.emit import DEFAULT_SIGNATURE, read
    from lowering.runtimes.interpreter import Session
    from nxpu_cli.running.feeds import check_bounds, feeds_for, open_feeds, output_files

    session: Session | PlanSession
    if path.suffix.lower() == ".json":
        from nxpu_cli.running.plans import PlanSession

        session = PlanSession(path, xnnpack=not no_xnnpack, **settings)
        for diagnostic in session.diagnostics:
            console.show(diagnostic)
        bounds = session.bounds
    else:
        data = read_bytes(path)
        contents = read(data, str(path))
        keys = list(contents.signatures)
        key = signature or (keys[0] if len(keys) == 1 else DEFAULT_SIGNATURE)
        bounds = recorded_bounds(contents.metadata, key)
        session = Session(data, xnnpack=not no_xnnpack, **settings)
    with session:
        ports = session.signature(signature)
        feeds = feeds_for(ports.inputs, open_feeds([*more_inputs, *inputs], list(ports.inputs)))
        check_bounds(feeds, bounds)
        outputs = session.run(feeds, signature)
        times = [1e3 * s for s in session.time(feeds, repeat, signature)] if repeat else []
    write_all(output_files(outputs, output))
    listed = (_described(name, values, ports.outputs[name]) for name, values in outputs.items())
    console.info(f"wrote {output}: {', '.join(listed)}")
    if times:
        click.echo(
            f"{repeat} runs: median {median(times):.3f} ms, "
            f"fastest {min(times):.3f} ms, slowest {max(times):.3f} ms"
        )


def _described(name: str, values: np.ndarray, port: Port) -> str:
    grid = f" (scale {port.scale:.6g}, zero point {port.zero_point})" if port.scale else ""
    return f"`{name}` {values.dtype}{list(values.shape)}{grid}"
