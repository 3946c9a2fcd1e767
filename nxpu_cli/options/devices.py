"""The options that name devices, shared by `compile` and `inspect`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def target_options(command: Command) -> Command:
    """Adds the arguments `devices`, `unavailable` and `require_npu`."""
    command = click.option(
        "--require-npu",
        is_flag=True,
        help="Fail, naming each op and reason, if any op is not on an NPU.",
    )(command)
    command = click.option(
        "--unavailable",
        multiple=True,
        metavar="NAME",
        help="Plan as if this device were switched off.",
    )(command)
    return click.option(
        "--device",
        "devices",
        multiple=True,
        metavar="A,B,...",
        help="Device profiles in order of priority, by name or file. `nxpu devices` lists them.",
    )(command)


def device_options(command: Command) -> Command:
    """Adds those of `target_options`, and `split`."""
    split = click.option(
        "--split", is_flag=True, help="Also write one model for each partition, and plan.json."
    )
    return target_options(split(command))
