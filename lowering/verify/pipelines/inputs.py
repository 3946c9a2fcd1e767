"""Random inputs for a pipeline, each inside the domain of the steps that read it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from grammar.ir import Variable
from lowering.graph.arrays import byte_size
from lowering.launch.pipeline import Binding, Copy
from lowering.verify.drawing.domain import Setting, find_domain
from lowering.verify.drawing.random_inputs import MIDDLE, Domain, Drawing, Style
from lowering.verify.executor.flow import STEERING, Role
from lowering.verify.executor.run import Data, Kernel
from lowering.verify.pipelines.chain import Bytes
from lowering.verify.pipelines.commands import Command, Dispatch
from lowering.verify.ports import Ports, raw
from lowering.verify.sampling import sample


@frozen
class _Reader:
    """A kernel that reads `place`, in a model input, as `variable`."""

    kernel: Kernel
    variable: Variable
    place: Binding

    @property
    def roles(self) -> set[Role]:
        roles = self.kernel.flow.roles
        return {
            role for source in roles if source[0] == self.variable.name for role in roles[source]
        }

    def freedom(self, domain: Domain) -> tuple[float, bool]:
        """Sorts the reader that asks most of its bytes first."""
        ranges = domain.ranges.items()
        spans = (high - low for (name, _), (low, high) in ranges if name == self.variable.name)
        return min(spans, default=math.inf), not self.roles


class PipelineInputs:
    """Finds the kernels that read each input, through copies too, and draws for them.

    `places` has, for each step, where in the model's inputs its variables lie.
    """

    def __init__(
        self,
        commands: Sequence[Command],
        kernels: Mapping[Dispatch, Kernel],
        constants: Mapping[str, np.ndarray],
        ports: Ports,
    ) -> None:
        self._kernels, self._weights, self._ports = kernels, Bytes(constants), ports
        self._given = ports.given()
        origins = {name: Binding(name) for name in ports.inputs if name not in self._given}
        self.is_random = bool(origins)
        domains: dict[_Reader, Domain] = {}
        self.places: dict[Dispatch, dict[str, Binding]] = defaultdict(dict)
        searched: dict[Hashable, Domain] = {}
        for command in commands:
            if isinstance(command, Copy) and (origin := origins.get(command.source.buffer)):
                shift = origin.offset + command.source.offset - command.target.offset
                origins.setdefault(command.target.buffer, Binding(origin.buffer, shift))
            elif isinstance(command, Dispatch):
                for reader in self._readers_in(command, origins):
                    self.places[command][reader.variable.name] = reader.place
                    is_limited = reader.roles & {*STEERING, Role.RESTRICTED}
                    if is_limited and reader.kernel not in searched:
                        searched[reader.kernel] = self._domain(command)
                    domains[reader] = searched.get(reader.kernel, Domain())
        # Where several steps read the same bytes, the narrowest domain is drawn last, and wins.
        self._readers = sorted(domains.items(), key=lambda item: item[0].freedom(item[1]))[::-1]

    def _readers_in(self, dispatch: Dispatch, origins: Mapping[str, Binding]) -> Iterator[_Reader]:
        kernel, inputs = self._kernels[dispatch], dispatch.graph.inputs
        for variable in kernel.flow.buffers:
            binding = dispatch.binding(variable.name)
            if variable.name in inputs and (origin := origins.get(binding.buffer)):
                offset = origin.offset + binding.offset
                size = min(
                    byte_size(inputs[variable.name]), self._ports.size(origin.buffer) - offset
                )
                if offset >= 0 and size > 0:
                    yield _Reader(kernel, variable, Binding(origin.buffer, offset, size))

    def _domain(self, dispatch: Dispatch) -> Domain:
        kernel, inputs = self._kernels[dispatch], dispatch.graph.inputs
        names = kernel.flow.types
        drawn = {name: byte_size(inputs[name]) for name in names if name in inputs}
        fixed = {n: self._weights.read(dispatch.binding(n)) for n in names if n not in inputs}
        return find_domain(Setting(kernel, Data(fixed), drawn), sample(kernel, 0), MIDDLE, 0)[0]

    def draw(self, style: Style, reach: float, scale: float, seed: int) -> dict[str, np.ndarray]:
        """The bytes of each model input and open parameter. Floats are multiplied by `scale`."""
        rng, drawn, ports = np.random.default_rng(seed), Bytes({}), self._ports
        covered = {reader.place for reader, _ in self._readers}
        for name, port in ports.inputs.items():
            if Binding(name, 0, ports.size(name)) not in covered:
                values = rng.uniform(0, 4, port.shape).astype(ports.stored(name))
                drawn.write(Binding(name), raw(values))
        for reader, domain in self._readers:
            scaled = replace(domain, scale=min(scale, domain.scale))
            drawing = Drawing(reader.kernel.flow, scaled, style, rng)
            drawn.write(reader.place, drawing.buffer(reader.variable, reader.place.size or 0))
        contents = {name: drawn.read(Binding(name)) for name in ports.inputs}
        for dispatch, kernel in self._kernels.items():
            drawing = Drawing(kernel.flow, Domain(), style, rng)
            fields = drawing.parameters(dispatch.fields.values(), reach)
            contents |= {name: raw(values) for name, values in fields.items()}
        return contents | self._given
