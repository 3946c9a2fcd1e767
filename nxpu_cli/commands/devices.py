"""`nxpu devices`: list the profiles, check them, or measure this host."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from grammar.diagnostics import BadInput, CompileError
from lowering.files import write_all
from nxpu_cli.columns import columns
from nxpu_cli.console import Console
from nxpu_cli.options.common import PATH, verbosity_options

if TYPE_CHECKING:
    from lowering.devices.profile import Profile

MEASURED_PROFILE = """\
# Written by `nxpu devices --measure`. Name this file last in `--device`.
format = 1
name = "cpu"
extends = "cpu"
description = "LiteRT's own kernels, with the copy rate of one host."

[costs]
bytes_per_us = {rate:.0f}
"""


@click.command("devices")
@click.argument("references", metavar="[PROFILE]...", nargs=-1)
@click.option("--check", is_flag=True, help="Compare with the real compiler or runtime.")
@click.option("--measure", is_flag=True, help="Write a CPU profile with this host's copy rate.")
@click.option(
    "-o", "--output", type=PATH, help="The file that --measure writes.  [default: host.toml]"
)
@verbosity_options
def command(
    references: tuple[str, ...], check: bool, measure: bool, output: Path | None, console: Console
) -> None:
    """List device profiles, or check them against the real thing.

    A PROFILE is a built-in name or a file, and may end in @LEVEL. Naming one shows its rules.
    """
    from lowering.devices.profile_file import builtin_names, load_profile

    if measure and (check or references):
        raise click.UsageError("--measure takes no profile, and does not go with --check")
    if output and not measure:
        raise click.UsageError("--output goes with --measure")
    if measure:
        output, rate = output or Path("host.toml"), _copy_rate()
        write_all({output: MEASURED_PROFILE.format(rate=rate).encode()})
        console.info(f"this host copies {rate:.0f} bytes a microsecond; wrote {output}")
        return
    profiles = [load_profile(reference) for reference in references or builtin_names()]
    if check:
        _check(profiles, named=bool(references))
    elif references:
        click.echo("\n\n".join(map(_details, profiles)))
    else:
        rows = [(p.name, p.kind, _standing(p), p.description + _levels(p)) for p in profiles]
        click.echo(columns([("NAME", "KIND", "CHECKED WITH", "DESCRIPTION"), *rows]))


def _standing(profile: Profile) -> str:
    return profile.checked_with or "never checked"


def _levels(profile: Profile) -> str:
    if not profile.levels:
        return ""
    return f" Levels: {', '.join(profile.levels)}; in use: {profile.levels[profile.level]}."


def _details(profile: Profile) -> str:
    def ops(names: frozenset[str] | None) -> str:
        return "any op" if names is None else " ".join(sorted(names))

    rows = [
        (f"{profile.name}: {profile.description}{_levels(profile)}",),
        (f"{profile.kind}, in the memory `{profile.memory}`; {_standing(profile)}",),
    ]
    for entry in (e for e in profile.support if profile.level in e.scope.levels):
        types = ", ".join(entry.types or ["any type"])
        rows += [("",), (f"takes, on {types}: {ops(entry.scope.ops)}",), (f"  {entry.source}",)]
    for limit in (limit for limit in profile.limits if profile.level in limit.scope.levels):
        rule = f"limit on {ops(limit.scope.ops)}: {limit.decline}"
        rows += [("",), (rule,), (f"  {limit.decline.source}",)]
    return columns(rows)


def _check(profiles: list[Profile], named: bool) -> None:
    from lowering.devices.drift import check_profile
    from lowering.devices.profile_file import load_profile
    from lowering.runtimes.outcome import Absent

    host, drifted = load_profile("cpu"), []
    for profile in profiles:
        if not profile.tool:
            if named:
                raise BadInput(
                    f"nothing here can check the profile `{profile.name}`",
                    help="no software for it runs without the device",
                )
            click.echo(f"{profile.name}: never checked; no compiler or runtime for it runs here")
            continue
        try:
            checked = check_profile(profile, host)
        except Absent as absent:
            if named:
                raise
            click.echo(f"{profile.name}: not checked now; {absent}")
            continue
        click.echo(
            f"{profile.name}: {checked.taken} probes claimed, {checked.declined} denied; "
            f"{profile.tool} disagrees on {len(checked.drift)}"
            + (f"; no probe for {', '.join(checked.unprobed)}" if checked.unprobed else "")
        )
        for drift in checked.drift:
            click.echo(f"  {drift.probe}: the profile says it {drift.claimed}; it {drift.found}")
        drifted += [f"`{profile.name}`"] if checked.drift else []
    if drifted:
        raise CompileError(f"drift between profile and device: {', '.join(drifted)}")


def _copy_rate() -> float:
    """In bytes a microsecond."""
    import timeit

    import numpy as np

    # Larger than any cache, and the slowest of several copies: the estimate should not flatter.
    source, target = np.ones(64 << 20, np.uint8), np.ones(64 << 20, np.uint8)
    seconds = max(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=5))
    return max(source.size / (seconds * 1e6), 1)
