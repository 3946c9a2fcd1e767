"""Checks a model of several dispatches.

Each step's own graph is run on what the steps before it left in the buffers, and each distinct
step is compared there with its kernel. The final model must then give what that chain gave, which
checks the linking and every optimisation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from grammar.diagnostics import CompileError, Diagnostic
from grammar.ir import Variable
from grammar.types import Scalar, round_up
from lowering.graph.operation import InvalidGraph
from lowering.verify.chain import Bytes, Chain, Observer, byte_size, open_parameters
from lowering.verify.commands import Command, Copy, Dispatch, Range
from lowering.verify.domain import Setting, find_domain
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.executor.flow import Role
from lowering.verify.executor.run import Data, Kernel
from lowering.verify.inputs import MIDDLE, OTHER_STYLES, Domain, Drawing, Style
from lowering.verify.interpreter import InterpreterError, Model, Session
from lowering.verify.ports import Ports, fitted, raw, single_scalars
from lowering.verify.results import Ledger, Mismatch, Options, Verification, summary
from lowering.verify.sampling import sample
from lowering.verify.tolerance import Part, Spreads, Tally, compare, distance, jitters, rounding_of
from lowering.verify.trial import Trial

SMALL_PIPELINE = 1 << 20
"""With fewer elements than this in all its tensors, a pipeline is cheap to run several times."""
FURTHER_STEPS = 3e5
_LIMITING = {Role.INDEX, Role.LOOP_BOUND, Role.CONDITION, Role.RESTRICTED}


def verify_pipeline(
    commands: Sequence[Command],
    model: Model,
    *,
    constants: Mapping[str, np.ndarray] | None = None,
    options: Options | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """`constants` are the bytes of the weights, by buffer. A Mismatch names the first bad step."""
    options = options or Options()
    with Session(model, runtime=options.runtime, xnnpack=options.xnnpack) as session:
        check = _PipelineCheck(commands, constants or {}, options.seed, progress)
        try:
            return check.run(Ports(session, options, check.scalars()))
        except InterpreterError as error:
            raise Mismatch(str(error), check.final.span) from None


@dataclass(frozen=True, slots=True)
class _Reader:
    """A step that reads a model input as `variable`, from `place` in it."""

    dispatch: Dispatch
    variable: Variable
    place: Range


def _identity(dispatch: Dispatch) -> Hashable:
    """Steps that differ only in their weights' values count as one."""
    step = dispatch.step
    ports = [*dispatch.graph.inputs.items(), *dispatch.graph.outputs.items()]
    shapes = tuple((name, port.shape) for name, port in ports)
    kinds = tuple(op.kind for op in dispatch.graph.ops)
    return step.entry, step.dispatch, step.parameters, *sorted(step.sizes.items()), shapes, kinds


@contextmanager
def _naming(ledger: Ledger) -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        if not isinstance(error, Mismatch):
            error.diagnostic = replace(error.diagnostic, message=ledger.named(str(error)))
            error.args = (error.diagnostic.message,)
        raise


class _PipelineCheck:
    def __init__(
        self,
        commands: Sequence[Command],
        constants: Mapping[str, np.ndarray],
        seed: int,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.commands, self.constants, self.seed, self.progress = (
            commands,
            constants,
            seed,
            progress,
        )
        self.dispatches = [command for command in commands if isinstance(command, Dispatch)]
        self.keys = {id(dispatch): _identity(dispatch) for dispatch in self.dispatches}
        self.kernels: dict[Hashable, Kernel] = {}
        self.ledgers: dict[Hashable, Ledger] = {}
        for dispatch in self.dispatches:
            if (key := self.keys[id(dispatch)]) not in self.kernels:
                kernel = self.kernels[key] = Kernel(dispatch.step)
                span = dispatch.step.entry.function.span
                self.ledgers[key] = Ledger(span, dispatch.label, kernel.workgroups)
        spans = (dispatch.step.entry.function.span for dispatch in reversed(self.dispatches))
        self.final = Ledger(next(spans, None))
        self.roundings: dict[Hashable, float] = {}
        self.steps = 0.0

    def kernel(self, dispatch: Dispatch) -> Kernel:
        return self.kernels[self.keys[id(dispatch)]]

    def scalars(self) -> dict[str, Scalar]:
        """The type of each buffer that is only ever bound as one."""
        found: dict[str, set[Scalar]] = {}
        for dispatch in self.dispatches:
            fields = open_parameters(dispatch)
            own = single_scalars(self.kernel(dispatch).flow.buffers, dispatch.step.parameters)
            for name, scalar in own.items():
                outer = (
                    dispatch.arguments.get(name, name)
                    if name in fields
                    else dispatch.binding(name).buffer
                )
                found.setdefault(outer, set()).add(scalar)
        return {name: scalars.pop() for name, scalars in found.items() if len(scalars) == 1}

    def run(self, ports: Ports) -> Verification:
        given = ports.given()
        readers = self._readers([name for name in ports.inputs if name not in given], ports)
        feeds: dict[str, np.ndarray] = {}
        for number, (style, reach, scale) in enumerate(
            self._plans(bool(ports.inputs.keys() - given))
        ):
            inputs = self._draw(ports, readers, style, reach, scale, self.seed + number) | given
            contents = {**self.constants, **inputs}
            try:
                chain = Chain(contents).run(self.commands, self._observer(strict=number == 0))
            except (IndexError, InvalidGraph):
                cause = "an index is out of range, on the inputs that were tried"
                self.final.obstacle = Diagnostic("warning", cause, self.final.span)
                continue
            feeds = feeds or ports.feeds(inputs)
            self._judge(contents, chain, ports.run(ports.feeds(inputs)))
        reference = "wgpu" if any(dispatch.shader for dispatch in self.dispatches) else "builtin"
        return summary([*self.ledgers.values(), self.final], reference, feeds)

    def _plans(self, draws: bool) -> Iterator[tuple[Style, float, float]]:
        """The style, the reach of dynamic parameters, and the scale of floats, for each run."""
        yield Style.PLAIN, MIDDLE, 1.0
        if not draws:
            return
        scale = 1.0
        for style, smaller in (Style.PLAIN, 0.1), (Style.PLAIN, 0.01), (Style.TIES, 0.01):
            if any(ledger.doubt() for ledger in [*self.ledgers.values(), self.final]):
                scale = smaller
                yield style, MIDDLE, scale
        steps = (dispatch.step for dispatch in self.dispatches)
        if any(each.maximum is not None for step in steps for each in step.parameters):
            yield from ((Style.PLAIN, reach, scale) for reach in (1.0, 0.0))
        first = self.steps
        for style, reach in OTHER_STYLES:
            if self._elements() < SMALL_PIPELINE and self.steps <= FURTHER_STEPS + first / 4:
                yield style, reach, scale

    def _elements(self) -> int:
        ops = (op for dispatch in self.dispatches for op in dispatch.graph.ops)
        return sum(tensor.size for op in ops for tensor in (*op.operands, *op.outputs))

    def _readers(self, inputs: Sequence[str], ports: Ports) -> list[tuple[_Reader, Domain]]:
        """Who reads each input, and in what domain. The narrowest comes last, to be drawn last."""
        origins = {name: Range(name) for name in inputs}
        found: dict[Hashable, tuple[_Reader, Domain]] = {}
        for command in self.commands:
            if isinstance(command, Copy) and (origin := origins.get(command.source.buffer)):
                shift = origin.offset + command.source.offset - command.target.offset
                origins.setdefault(command.target.buffer, Range(origin.buffer, shift))
            elif isinstance(command, Dispatch):
                readers = list(self._readers_in(command, origins, ports))
                fresh = {(r.place, self.keys[id(command)], r.variable): r for r in readers}
                if fresh.keys() - found.keys():
                    domain = self._domain(command, readers)
                    found |= {key: (reader, domain) for key, reader in fresh.items()}

        def freedom(item: tuple[_Reader, Domain]) -> tuple[bool, float]:
            reader, domain = item
            name, roles = reader.variable.name, self.kernel(reader.dispatch).flow.roles
            spans = [high - low for (own, _), (low, high) in domain.ranges.items() if own == name]
            return not any(own == name for own, _ in roles), min(spans, default=math.inf)

        return sorted(found.values(), key=freedom)[::-1]

    def _readers_in(
        self, dispatch: Dispatch, origins: Mapping[str, Range], ports: Ports
    ) -> Iterator[_Reader]:
        for variable in self.kernel(dispatch).flow.buffers:
            binding, port = (
                dispatch.binding(variable.name),
                dispatch.graph.inputs.get(variable.name),
            )
            if port is not None and (origin := origins.get(binding.buffer)):
                offset = origin.offset + binding.offset
                size = min(byte_size(port), ports.size(origin.buffer) - offset)
                if offset >= 0 and size > 0:
                    yield _Reader(dispatch, variable, Range(origin.buffer, offset, size))

    def _domain(self, dispatch: Dispatch, readers: Sequence[_Reader]) -> Domain:
        kernel, names = self.kernel(dispatch), {reader.variable.name for reader in readers}
        if not any(
            name in names and used & _LIMITING for (name, _), used in kernel.flow.roles.items()
        ):
            return Domain()
        inputs, weights = dispatch.graph.inputs, Bytes(self.constants)
        drawn = {
            name: byte_size(inputs[name]) for name in inputs.keys() - open_parameters(dispatch)
        }
        others = (variable.name for variable in kernel.flow.buffers if variable.name not in drawn)
        fixed = Data({name: weights.read(dispatch.binding(name)) for name in others})
        setting = Setting(kernel, fixed, drawn)
        return find_domain(setting, sample(kernel, self.seed), MIDDLE, self.seed)[0]

    def _draw(
        self,
        ports: Ports,
        readers: Sequence[tuple[_Reader, Domain]],
        style: Style,
        reach: float,
        scale: float,
        seed: int,
    ) -> dict[str, np.ndarray]:
        rng, drawn = np.random.default_rng(seed), Bytes({})
        for name, port in ports.inputs.items():
            if not any(reader.place == Range(name, 0, ports.size(name)) for reader, _ in readers):
                values = (
                    rng.integers(0, 8, port.shape)
                    if "int" in port.dtype
                    else rng.normal(size=port.shape)
                )
                drawn.write(Range(name), raw(values.astype(ports.stored(name))))
        for reader, domain in readers:
            flow = self.kernel(reader.dispatch).flow
            drawing = Drawing(flow, replace(domain, scale=min(scale, domain.scale)), style, rng)
            drawn.write(reader.place, drawing.buffer(reader.variable, reader.place.size or 0))
        for dispatch in self.dispatches:
            drawing = Drawing(self.kernel(dispatch).flow, Domain(), style, rng)
            for name, values in drawing.parameters(dispatch.step.parameters, reach).items():
                drawn.write(Range(dispatch.arguments.get(name, name)), raw(values))
        names = [
            *ports.inputs,
            *(d.arguments.get(n, n) for d in self.dispatches for n in open_parameters(d)),
        ]
        return {name: drawn.read(Range(name)) for name in names}

    def _observer(self, strict: bool, repeats: bool = False) -> Observer:
        seen: set[Hashable] = set()
        done = count(1)

        def observe(dispatch: Dispatch, chain: Chain, results: Mapping[str, np.ndarray]) -> None:
            if (key := self.keys[id(dispatch)]) not in seen or repeats:
                seen.add(key)
                ledger = (
                    replace(self.ledgers[key], label=dispatch.label)
                    if repeats
                    else self.ledgers[key]
                )
                with _naming(ledger):
                    self._check_step(dispatch, chain, results, ledger, strict)
            if self.progress and strict:
                self.progress(next(done), len(self.dispatches))

        return observe

    def _check_step(
        self,
        dispatch: Dispatch,
        chain: Chain,
        results: Mapping[str, np.ndarray],
        ledger: Ledger,
        strict: bool,
    ) -> None:
        kernel, graph, buffers = self.kernel(dispatch), dispatch.graph, {}
        for variable in kernel.flow.buffers:
            name, place = variable.name, dispatch.binding(variable.name)
            if port := graph.inputs.get(name) or graph.outputs.get(name):
                size = max(byte_size(port), dispatch.step.sizes.get(name, 0))
                buffers[name] = chain.buffers.read(place, size)
            else:
                buffers[name] = chain.buffers.read(place)
        fields = (each for each in dispatch.step.parameters if each.values is None)
        values = {
            each.name: chain.argument(dispatch, each.name).view(STORED[each.scalar])
            for each in fields
        }
        trial = Trial.run(kernel, Data(buffers, values), sample(kernel, self.seed))
        self.steps += trial.outcome.steps
        self.roundings[self.keys[id(dispatch)]] = trial.rounding
        if strict:
            trial.require_defined()
            trial.require_any_subgroup_size()
            trial.tell(ledger)
        if not trial.outcome.stalled:
            kept = {
                *graph.inputs,
                *(
                    name
                    for name in graph.outputs
                    if dispatch.binding(name).buffer in self.constants
                ),
            }
            trial.judge(ledger, results, kept, dispatch.shader)

    def _judge(
        self, contents: Mapping[str, np.ndarray], chain: Chain, outputs: Mapping[str, np.ndarray]
    ) -> None:
        tally = self._compare(contents, chain, outputs)
        if tally.difference:
            Chain(contents).run(self.commands, self._observer(strict=False, repeats=True))
            raise Mismatch(
                "each step agrees with its kernel, but the whole model disagrees with the steps "
                f"run one by one: {tally.difference}",
                self.final.span,
            )
        self.final.tallies.append(tally)

    def _compare(
        self, contents: Mapping[str, np.ndarray], chain: Chain, outputs: Mapping[str, np.ndarray]
    ) -> Tally:
        def values(run: Chain, name: str, dtype: np.dtype) -> np.ndarray:
            return run.buffers.read(Range(name), round_up(len(outputs[name]), 4)).view(dtype)

        parts = []
        for name, output in outputs.items():
            padded = fitted(output, round_up(len(output), 4))
            widths = chain.widths.read(Range(name), len(padded))
            for width, dtype in (
                (4, np.dtype(np.float32)),
                (2, np.dtype(np.float16)),
                (0, np.dtype(np.uint8)),
            ):
                cells = (widths[: len(output) : dtype.itemsize] == width).nonzero()[0]
                if len(cells):
                    expected = values(chain, name, dtype)[cells]
                    parts.append(Part(name, cells, expected, padded.view(dtype)[cells]))

        def noise(dispatch: Dispatch) -> float:
            return self.roundings[self.keys[id(dispatch)]] / 2

        def spreads() -> Spreads:
            for jitter in jitters(64 * SMALL_PIPELINE / (self._elements() + 1)):
                with suppress(IndexError, InvalidGraph):
                    run = Chain(contents, jitter, noise).run(self.commands)
                    yield [
                        distance(
                            each.expected, values(run, each.buffer, each.expected.dtype)[each.cells]
                        )
                        for each in parts
                    ]

        rounding = math.hypot(
            rounding_of(0), *(2 * noise(dispatch) for dispatch in self.dispatches)
        )
        return compare(parts, rounding, spreads(), approximates=True)
