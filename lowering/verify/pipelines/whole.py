"""Checks a model of several dispatches.

Each step's own graph is run on what the steps before it left in the buffers, and is compared there
with its kernel. The final model must then give what that chain gave, which checks the linking and
every optimisation. The same is then done on hard inputs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic, UndefinedResult
from grammar.types import Scalar, round_up
from lowering.graph.arrays import byte_size
from lowering.graph.operation import InvalidGraph
from lowering.launch.pipeline import Binding
from lowering.runtimes.interpreter import InterpreterError, Loaded, Model, opened
from lowering.verify.check import TRIAL_STEPS
from lowering.verify.coverage import require_covered
from lowering.verify.drawing.random_inputs import MIDDLE, OTHER_STYLES, Domain, Drawing, Style
from lowering.verify.executor.run import LONGEST_RUN, Data, Kernel
from lowering.verify.pipelines.chain import Bytes, Chain
from lowering.verify.pipelines.commands import Command, Dispatch
from lowering.verify.pipelines.hard_inputs import HardInputs, Inputs
from lowering.verify.pipelines.inputs import PipelineInputs
from lowering.verify.ports import Ports, fitted, single_scalars
from lowering.verify.results import Ledger, Mismatch, Options, Verification, on, summary
from lowering.verify.sampling import sample
from lowering.verify.tolerance import Part, Spreads, Tally, compare, distance, jitters, rounding_of
from lowering.verify.trial import HARD_ROUNDING, Trial, floor_of

SMALL_PIPELINE = 1 << 20
"""With fewer elements than this in all its tensors, a pipeline is cheap to run several times."""
FURTHER_STEPS = 3e5
"""Further styles of input are tried until the executor has spent this."""
REPEAT_STEPS = 2e5
"""Of the steps that repeat one with other weights the first is checked, and more within this."""
FEWEST_HARD = 6
"""So many runs on hard data are made of any pipeline, and more while that is cheap."""
HARD_STEPS = 4e5
ELEMENTS_PER_STEP = 16
_BY_WIDTH: dict[int, np.dtype] = {4: np.dtype("f4"), 2: np.dtype("f2"), 0: np.dtype("u1")}

Progress = Callable[[int, int], None]


def verify_pipeline(
    commands: Sequence[Command],
    model: Model | Loaded,
    *,
    constants: Mapping[str, np.ndarray] | None = None,
    options: Options | None = None,
    progress: Progress = lambda done, total: None,
) -> Verification:
    """`constants` are the bytes of the weights, by buffer. A Mismatch names the first bad step."""
    options = options or Options()
    with opened(model, runtime=options.runtime, xnnpack=options.xnnpack) as session:
        check = _PipelineCheck(commands, constants or {}, options.seed, progress)
        try:
            return check.run(Ports(session, options, check.scalars()), options.will_be_quantized)
        except InterpreterError as error:
            raise Mismatch(str(error), check.final.span) from None


def _identity(dispatch: Dispatch) -> Hashable:
    """Steps that differ only in their weights' values count as one."""
    step, graph = dispatch.step, dispatch.graph
    shapes = tuple(
        (key, port.shape) for key, port in [*graph.inputs.items(), *graph.outputs.items()]
    )
    kinds = tuple(op.kind for op in graph.ops)
    return step.entry, step.dispatch, step.parameters, *sorted(step.sizes.items()), shapes, kinds


def _at(contents: np.ndarray, dtype: np.dtype, cells: np.ndarray) -> np.ndarray:
    """The scalars at rising `cells`. All of a buffer is not copied."""
    values = fitted(contents, round_up(len(contents), 4)).view(dtype)
    return values if len(cells) == len(values) else values[cells]


@contextmanager
def _naming(ledger: Ledger) -> Iterator[None]:
    try:
        yield
    except (UndefinedResult, BadInput) as error:
        error.diagnostic = replace(error.diagnostic, message=ledger.named(str(error)))
        raise


class _PipelineCheck:
    def __init__(
        self,
        commands: Sequence[Command],
        constants: Mapping[str, np.ndarray],
        seed: int,
        progress: Progress,
    ) -> None:
        self.commands, self.constants = commands, constants
        self.seed, self.progress = seed, progress
        self.kernels: dict[Dispatch, Kernel] = {}
        self.ledgers: dict[Kernel, Ledger] = {}
        self.final = Ledger(None)
        distinct: dict[Hashable, Kernel] = {}
        for dispatch in (command for command in commands if isinstance(command, Dispatch)):
            key, self.final.span = _identity(dispatch), dispatch.step.entry.function.span
            if key not in distinct:
                kernel = distinct[key] = Kernel(dispatch.step)
                self.ledgers[kernel] = Ledger(self.final.span, dispatch.label, kernel.workgroups)
            self.kernels[dispatch] = distinct[key]
        ops = (op for dispatch in self.kernels for op in dispatch.graph.ops)
        self.elements = sum(tensor.size for op in ops for tensor in (*op.operands, *op.outputs))
        self.roundings = dict.fromkeys(self.ledgers, 0.0)
        self.steps = 0.0
        self.trials: dict[Dispatch, Trial] = {}  # of the latest run
        self.plain: dict[Dispatch, Trial] = {}  # of the run that hard data is made from
        self.places: Mapping[Dispatch, Mapping[str, Binding]] = {}

    def scalars(self) -> dict[str, Scalar]:
        """The type of each buffer that is only ever bound as one."""
        found: dict[str, set[Scalar]] = {}
        for dispatch, kernel in self.kernels.items():
            own = single_scalars(kernel.flow.buffers, dispatch.fields.values())
            for name, scalar in own.items():
                found.setdefault(dispatch.binding(name).buffer, set()).add(scalar)
        return {name: scalars.pop() for name, scalars in found.items() if len(scalars) == 1}

    def run(self, ports: Ports, will_be_quantized: bool) -> Verification:
        inputs = PipelineInputs(self.commands, self.kernels, self.constants, ports)
        self.places = inputs.places
        first = None
        for number, plan in enumerate(self._plans(inputs.is_random)):
            plain = Inputs({**self.constants, **inputs.draw(*plan, self.seed + number)})
            if self._try(plain, ports, is_first=number == 0) and first is None:
                # Hard data must not settle a doubt, but a step may write only for such data.
                ledgers = [*self.ledgers.values(), self.final]
                if all(ledger.is_empty or not ledger.doubt() for ledger in ledgers):
                    first = plain, self.trials
        if first and inputs.is_random:
            hard = HardInputs(self.commands, self.kernels, inputs.places, *first)
            self._try_hard(hard.variations(will_be_quantized), ports, first[1])
        reference = "wgpu" if any(dispatch.shader for dispatch in self.kernels) else "builtin"
        return summary([*self.ledgers.values(), self.final], reference)

    def _is_in_doubt(self) -> bool:
        return any(ledger.doubt() for ledger in [*self.ledgers.values(), self.final])

    def _try(self, inputs: Inputs, ports: Ports, is_first: bool = False) -> bool:
        if chain := self._follow(inputs, is_first):
            self._judge(inputs, chain, ports.run(ports.feeds(inputs.contents)))
        return chain is not None

    def _try_hard(
        self, series: Iterator[Inputs], ports: Ports, plain: dict[Dispatch, Trial]
    ) -> None:
        self.plain, self.steps = plain, 0.0
        for number, inputs in enumerate(series, 1):
            self._try(inputs, ports)
            self.steps += self.elements / ELEMENTS_PER_STEP + TRIAL_STEPS * len(self.ledgers)
            if number >= FEWEST_HARD and self.steps > HARD_STEPS:
                return

    def _plans(self, is_random: bool) -> Iterator[tuple[Style, float, float]]:
        """The style, the reach of dynamic parameters, and the scale of floats, for each run."""
        scale = 1.0
        yield Style.PLAIN, MIDDLE, scale
        if not is_random:
            return
        for style, smaller in (Style.PLAIN, 0.1), (Style.TIES, 0.01):
            if self._is_in_doubt():
                scale = smaller
                yield style, MIDDLE, scale
        if any(each.maximum is not None for d in self.kernels for each in d.step.parameters):
            yield from ((Style.PLAIN, reach, scale) for reach in (1.0, 0.0))
        for style, reach in OTHER_STYLES:
            if self.elements < SMALL_PIPELINE and self.steps < FURTHER_STEPS:
                yield style, reach, scale

    def _follow(
        self, inputs: Inputs, is_first: bool = False, is_thorough: bool = False
    ) -> Chain | None:
        """Run the chain, checking steps on the way. None if the inputs are outside its domain."""
        chain, seen = Chain(self.kernels, inputs.contents), Counter[object]()
        self.trials = {}
        for position, command in enumerate(self.commands):
            if is_first:
                self.progress(position, len(self.commands))
            if not isinstance(command, Dispatch):
                chain.move(command)
                continue
            try:
                results = chain.evaluate(command)
            except InvalidGraph as error:
                if not inputs.hard:
                    self._explain(command, chain.buffers, error)
                return None
            kernel = self.kernels[command]
            is_cheap = self.steps + TRIAL_STEPS * len(self.trials) < REPEAT_STEPS
            is_worth = is_first and not seen[command.graph] and (seen[kernel] == 1 or is_cheap)
            is_due = not seen[kernel] or is_worth or is_thorough
            if is_due and not (inputs.hard and chain.has_lost(command)):
                seen.update((kernel, command.graph))
                if not self._check_step(command, chain.buffers, results, is_first, inputs):
                    return None
            chain.store(command, results)
        return chain

    def _trial(self, dispatch: Dispatch, buffers: Bytes) -> Trial:
        kernel, ports = self.kernels[dispatch], {**dispatch.graph.outputs, **dispatch.graph.inputs}
        sizes = {n: max(byte_size(port), kernel.step.sizes.get(n, 0)) for n, port in ports.items()}
        contents = {n: buffers.read(dispatch.binding(n), sizes.get(n)) for n in kernel.flow.types}
        # A field that the graph does not take may share its name with another step's.
        drawing = Drawing(kernel.flow, Domain(), Style.PLAIN, np.random.default_rng(self.seed))
        fields = drawing.parameters(kernel.step.parameters, MIDDLE)
        for name in fields.keys() & dispatch.graph.inputs.keys():
            fields[name] = buffers.read(Binding(name), fields[name].nbytes).view(fields[name].dtype)
        data = Data(contents, fields)
        drawn = self.places.get(dispatch, ())
        budget = (
            4 * self.plain[dispatch].outcome.steps + 3e5 if dispatch in self.plain else LONGEST_RUN
        )
        trial = Trial.run(kernel, data, sample(kernel, self.seed), budget, drawn)
        self.trials[dispatch] = trial
        self.steps += trial.outcome.steps
        self.roundings[kernel] = max(self.roundings[kernel], trial.rounding)
        return trial

    def _explain(self, dispatch: Dispatch, buffers: Bytes, error: InvalidGraph) -> None:
        """A step's graph may fail only where its kernel has no result."""
        trial, span = self._trial(dispatch, buffers), dispatch.step.entry.function.span
        if not trial.may_be_undefined:
            raise Mismatch(f"{dispatch.label}: the model fails, but not the kernel: {error}", span)
        cause = f"in {dispatch.label}, on the inputs that were tried, {error}"
        self.final.obstacle = Diagnostic("warning", cause, span)

    def _check_step(
        self,
        dispatch: Dispatch,
        buffers: Bytes,
        results: Mapping[str, np.ndarray],
        is_first: bool,
        inputs: Inputs,
    ) -> bool:
        """False if hard data leaves the step without a result."""
        ledger = self.ledgers[self.kernels[dispatch]]
        is_repeat = ledger.label != dispatch.label
        ledger = replace(ledger, label=dispatch.label) if is_repeat else ledger
        with _naming(ledger):
            trial = replace(self._trial(dispatch, buffers), what=inputs.what, hard=inputs.hard)
            if inputs.hard and not trial.is_as_defined_as(self.plain.get(dispatch, trial)):
                return False
            if is_first and not is_repeat:
                trial.examine(ledger)
            if not trial.outcome.stalled:
                shader = None if inputs.hard else dispatch.shader
                weights = (n for n in results if dispatch.binding(n).buffer in self.constants)
                trial.judge(ledger, results, {*dispatch.graph.inputs, *weights}, shader)
                if is_first and not is_repeat and dispatch.is_inferred:
                    require_covered(trial, results)
        return True

    def _judge(self, inputs: Inputs, chain: Chain, outputs: Mapping[str, np.ndarray]) -> None:
        tally = self._compare(inputs, chain, outputs)
        if tally.difference:
            self._follow(inputs, is_thorough=True)
            raise Mismatch(
                "each step agrees with its kernel, but the whole model disagrees with the steps "
                f"run one by one{on(inputs.what)}: {tally.difference}",
                self.final.span,
            )
        self.final.tallies.append(tally)

    def _compare(self, inputs: Inputs, chain: Chain, outputs: Mapping[str, np.ndarray]) -> Tally:
        def left_by(run: Chain, name: str, dtype: np.dtype, cells: np.ndarray) -> np.ndarray:
            return _at(run.buffers.read(Binding(name), len(outputs[name])), dtype, cells)

        parts, every = [], cache(np.arange)
        for name, output in outputs.items():
            widths = chain.widths.read(Binding(name), len(output))
            for width, dtype in _BY_WIDTH.items():
                marks = widths[:: dtype.itemsize] == width
                cells = every(len(marks)) if marks.all() else marks.nonzero()[0]
                got = _at(output, dtype, cells)
                parts.append(Part(name, cells, left_by(chain, name, dtype, cells), got))
        roundings = {dispatch: self.roundings[kernel] for dispatch, kernel in self.kernels.items()}

        def spreads() -> Spreads:
            for jitter in jitters(64 * SMALL_PIPELINE / (self.elements + 1)):
                with suppress(InvalidGraph):
                    run = Chain(
                        self.kernels, inputs.contents, jitter, {} if inputs.hard else roundings
                    )
                    run.run(self.commands)
                    moved = (left_by(run, p.buffer, p.expected.dtype, p.cells) for p in parts)
                    yield list(map(distance, (part.expected for part in parts), moved))

        rounding = math.hypot(rounding_of(0), *roundings.values())
        rounding += HARD_ROUNDING * bool(inputs.hard)
        return compare(parts, rounding, spreads(), approximates=True, floor=floor_of(inputs.hard))
