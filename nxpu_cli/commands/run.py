"""`nxpu run`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import click

from nxpu_cli.console import Console
from nxpu_cli.files import read_bytes, write_all
from nxpu_cli.options.common import (
    PATH,
    console_options,
    inputs_option,
    runtime_option,
    signature_option,
)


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

    from nxpu_cli.running.feeds import feeds_for, open_feeds, output_files

    with _open(path, xnnpack=not no_xnnpack, **settings) as session:
        for diagnostic in getattr(session, "diagnostics", ()):
            console.show(diagnostic)
        ports = session.signature(signature).inputs
        feeds = feeds_for(ports, open_feeds([*more_inputs, *inputs], list(ports)))
        outputs = session.run(feeds, signature)
        times = [1e3 * s for s in session.time(feeds, repeat, signature)] if repeat else []
    write_all(output_files(outputs, output))
    listed = ", ".join(f"`{name}` {v.dtype}{list(v.shape)}" for name, v in outputs.items())
    console.info(f"wrote {output}: {listed}")
    if times:
        click.echo(
            f"{repeat} runs: median {median(times):.3f} ms, "
            f"fastest {min(times):.3f} ms, slowest {max(times):.3f} ms"
        )


def _open(path: Path, **settings: Any) -> AbstractContextManager[Any]:
    if path.suffix.lower() != ".json":
        from lowering.verify.interpreter import Session

        return Session(read_bytes(path), **settings)
    from nxpu_cli.running.plans import open_plan

    return open_plan(path, **settings)
