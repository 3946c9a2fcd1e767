"""The devices that a compile plans for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.devices.profile import Profile
from lowering.devices.profile_file import load_profile


@frozen
class Targets:
    """`profiles` are in order of priority. `host` is the CPU that stages transfers.

    With `split`, each device is given a model of its own ops, and otherwise the whole model.
    """

    profiles: tuple[Profile, ...]
    host: Profile
    unavailable: frozenset[str] = frozenset()
    require_npu: bool = False
    split: bool = False

    def available(self) -> list[Profile]:
        return [profile for profile in self.profiles if profile.name not in self.unavailable]


def resolve_targets(
    devices: Iterable[str],
    unavailable: Iterable[str] = (),
    require_npu: bool = False,
    split: bool = False,
) -> Targets:
    """Each string is a comma list of profiles. A CPU is added last, unless an NPU is required."""
    profiles = [load_profile(reference) for reference in _references(devices)]
    names = [profile.name for profile in profiles]
    for position, name in enumerate(names):
        if name in names[:position]:
            raise BadInput(f"`--device` has two profiles named `{name}`")
    if require_npu and not any(profile.kind == "npu" for profile in profiles):
        raise BadInput(
            "`--require-npu` needs an NPU among the devices",
            help="name one with `--device`; `nxpu devices` lists them",
        )
    host = next((profile for profile in profiles if profile.kind == "cpu"), None)
    if host is None:
        host = replace(load_profile(profiles[0].host if profiles else "cpu"), name="cpu")
        if host.name in names:
            raise BadInput(f"a profile named `{host.name}` must be of kind `cpu`")
        if not require_npu:
            profiles.append(host)
    return Targets(tuple(profiles), host, _switched_off(profiles, unavailable), require_npu, split)


def _references(lists: Iterable[str]) -> list[str]:
    references = [reference.strip() for text in lists for reference in text.split(",")]
    if "" in references:
        raise BadInput("a list of devices has an empty name")
    return references


def _switched_off(profiles: list[Profile], unavailable: Iterable[str]) -> frozenset[str]:
    names: list[str] = []
    for reference in _references(unavailable):
        matches = [p.name for p in profiles if reference in (p.name, p.family)]
        if not matches:
            raise BadInput(
                f"`--unavailable {reference}` names no device of this compile",
                help=f"the devices are {', '.join(profile.name for profile in profiles)}",
            )
        names += matches
    return frozenset(names)
