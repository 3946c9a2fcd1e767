"""The `nxpu` command. Each subcommand is imported only when it is needed."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from typing import Any, NoReturn

import click

from grammar.limits import recursion_room
from lowering.compiler.flags import WrongUsage
from lowering.files import STOP_SIGNALS
from lowering.launch.names import suggest
from lowering.version import VERSION
from nxpu_cli.console import Console, explain

COMMANDS = ("compile", "check", "verify", "run", "inspect", "devices", "capture", "misses")
TRACEBACK_VERBOSITY = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"nxpu_cli.commands.{cmd_name}").command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        word = args[0]
        if word not in COMMANDS and not word.startswith("-") and not ctx.resilient_parsing:
            advice = suggest(word, COMMANDS, "commands")
            if word.endswith((".wgsl", ".toml")):
                advice = f"did you mean `nxpu compile {word}`?"
            ctx.fail(f"there is no command `{word}`; {advice}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Whatever stops a command is a message, never a traceback."""
        console = ctx.ensure_object(Console)
        try:
            with recursion_room():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            console.show(explain(error))
            if console.verbosity >= TRACEBACK_VERBOSITY:
                import traceback

                traceback.print_exception(error)
            ctx.exit(2 if isinstance(error, WrongUsage) else 1)
        finally:
            console.clear()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, "-V", "--version", message="nxpu %(version)s")
def cli() -> None:
    """Compile WGSL compute kernels to verified TFLite (LiteRT) models."""


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def main() -> None:
    # A kill gets the same clean-up as Ctrl-C. A signal that is ignored, as under nohup, stays so.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # NumPy's BLAS starts a thread for each core on import, which a compile has no use for.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and the stages make many objects that live long; collecting often finds nothing.
    gc.set_threshold(100_000, 20, 20)
    try:
        cli(prog_name="nxpu")
    finally:
        gc.freeze()  # or Python collects them all once more on its way out
