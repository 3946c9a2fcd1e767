"""What a host program does: its commands in order, with the values that the user gave."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from grammar.diagnostics import CompileError, Diagnostic, Span
from grammar.frozen import frozen, frozen_by_identity
from grammar.ir import EntryPoint, Module, Texture
from lowering.launch.parameters import named_fields
from lowering.launch.step import Parameter
from lowering.launch.values import Number, Value

if TYPE_CHECKING:
    from lowering.launch.files.arrays import Stored

DEFAULT_SIGNATURE = "serving_default"
MAX_COMMANDS = 100_000
MAX_BUFFER_BYTES = 1 << 33


@frozen
class Binding:
    """A byte range of a buffer. Without a `size` it reaches to the buffer's end."""

    buffer: str
    offset: int = 0
    size: int | None = None


@frozen_by_identity
class Kernel:
    """A module and the text that it came from."""

    module: Module
    file: str
    text: str

    @cached_property
    def fields(self) -> list[Parameter]:
        return named_fields(self.module.variables)


@frozen_by_identity
class Command:
    """A manifest gives its commands a `label` for messages, a `span`, and perhaps a `name`."""

    _: KW_ONLY
    name: str = ""
    label: str = ""
    span: Span | None = None

    def bindings(self) -> list[Binding]:
        """The target of a copy or clear is the last."""
        raise NotImplementedError


@frozen_by_identity
class Dispatch(Command):
    """`params` are by any tail of a field's path, `overrides` by name or id, `bind` by variable."""

    kernel: Kernel
    entry: EntryPoint
    params: Mapping[str, Value] = field(default_factory=dict)
    overrides: Mapping[str, Number] = field(default_factory=dict)
    workgroups: tuple[int, int, int] | None = None
    bind: Mapping[str, Binding] = field(default_factory=dict)

    def binding(self, variable: str) -> Binding:
        return self.bind.get(variable) or Binding(variable)

    def bindings(self) -> list[Binding]:
        return [self.binding(variable.name) for variable in self.entry.resources]


@frozen
class Copy(Command):
    source: Binding
    target: Binding

    def bindings(self) -> list[Binding]:
        return [self.source, self.target]


@frozen
class Clear(Command):
    target: Binding

    def bindings(self) -> list[Binding]:
        return [self.target]


@frozen
class Length:
    """A model input, from 0 to `limit`, that says how far some `axes` of other inputs are filled.

    The commands are those for the limit. A cache is `growing` from an input into a longer output.
    Other dynamic values may be the length plus their `offsets`, and are then no inputs.
    """

    name: str
    limit: int
    axes: Mapping[str, tuple[int, ...]]
    growing: Mapping[str, str]
    offsets: Mapping[str, int] = field(default_factory=dict)


@frozen
class Pipeline:
    """The commands that become one signature. One kernel is a pipeline of one dispatch.

    `outputs` is None for what is written and not read afterwards, or is `needed` by another
    model. `manifest` is the file that lists the commands, if one does: nothing is then assumed.
    """

    commands: tuple[Command, ...]
    name: str = DEFAULT_SIGNATURE
    outputs: tuple[str, ...] | None = None
    needed: tuple[str, ...] = ()
    inout: tuple[str, ...] = ()
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dynamic: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, Stored] = field(default_factory=dict)
    textures: Mapping[str, Texture] = field(default_factory=dict)  # each is a buffer too
    subgroup_size: int | None = None
    assume_finite: bool = False
    manifest: str | None = None
    samples: Path | None = None
    length: Length | None = None
    sample_names: Mapping[str, str] = field(default_factory=dict)  # of the ports that were renamed

    @property
    def dispatches(self) -> list[Dispatch]:
        return [command for command in self.commands if isinstance(command, Dispatch)]


def subject_of(commands: Sequence[Command]) -> str:
    """What a message calls a manifest's step, or some entry points of one file."""
    names = [f"'{command.entry.name}'" for command in commands if isinstance(command, Dispatch)]
    return commands[0].label or f"entry point{'s' * (len(names) > 1)} {' + '.join(names)}"


def placed(diagnostic: Diagnostic, command: Command) -> Diagnostic:
    """`diagnostic`, saying which step or entry point it is about."""
    subject, span = subject_of([command]), diagnostic.span or command.span
    if span is None and isinstance(command, Dispatch):
        span = command.entry.function.span
    if diagnostic.message.startswith(subject):
        return diagnostic
    return replace(diagnostic, message=f"{subject}: {diagnostic.message}", span=span)


@contextmanager
def within(command: Command) -> Iterator[None]:
    """An error raised inside names `command`."""
    try:
        yield
    except CompileError as error:
        error.diagnostic = placed(error.diagnostic, command)
        raise
