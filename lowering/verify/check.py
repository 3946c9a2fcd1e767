"""Checks a model against the one dispatch that it was compiled from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from grammar.diagnostics import Diagnostic
from lowering.launch.step import Step
from lowering.runtimes.interpreter import InterpreterError, Loaded, Model, opened
from lowering.verify.coverage import require_covered
from lowering.verify.drawing import poison
from lowering.verify.drawing.domain import LONGEST_LOOP, Setting, find_domain
from lowering.verify.drawing.edge_cases import Edges, interleaved
from lowering.verify.drawing.input_uses import find_landmarks
from lowering.verify.drawing.magnitudes import magnitudes
from lowering.verify.drawing.random_inputs import MIDDLE, OTHER_STYLES, Domain, Style
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.executor.expressions import UnknownSize
from lowering.verify.executor.flow import STEERING, Role
from lowering.verify.executor.run import LONGEST_RUN, STEP_BUDGET, Data, Kernel
from lowering.verify.gpu import Shader
from lowering.verify.ports import Ports, raw, single_scalars
from lowering.verify.results import Ledger, Mismatch, Options, Verification, summary
from lowering.verify.sampling import affordable, sample
from lowering.verify.trial import Trial

UNSIZED_BYTES = 4 * 4099
"""What is drawn for a buffer of unknown size. It repeats as far as the kernel reads."""
FURTHER_STEPS = 6e5
"""What the trials after the first may cost together: about a tenth of a second."""
HARD_STEPS = 2e5
"""What the hard trials of a small kernel may cost together."""
FEWEST_HARD = 8
"""So many are tried on any kernel, as far as MOST_HARD_STEPS pay for them."""
MOST_HARD_STEPS = 1e7
TRIAL_STEPS = 1.5e4
"""What the smallest trial costs, for setting up the kernel and calling the model."""
BYTES_PER_STEP = 16
DIAGNOSED_WORKGROUPS, DIAGNOSED_STEPS = 12, STEP_BUDGET / 10
NARROW_WIDTHS = (4, 1, *[2, 3] * 5)
"""How many values indices take in each last resort. Two lists seldom differ at the first try."""


def verify_step(
    step: Step,
    model: Model | Loaded,
    *,
    constants: Mapping[str, np.ndarray] | None = None,
    keep: Collection[str] = (),
    shader: Shader | None = None,
    options: Options | None = None,
    is_inferred: bool = False,
) -> Verification:
    """Compare `model` with the kernel, run by the executor or, given its `shader`, by wgpu.

    `constants` are the bytes of the weights, and `keep` the buffers that keep what is not written.
    Raises Mismatch, Inconclusive or UndefinedResult, and BadInput if the result depends on the
    subgroup size, or a dispatch that `is_inferred` is too small.
    """
    options = options or Options()
    with opened(model, runtime=options.runtime, xnnpack=options.xnnpack) as session:
        kernel = Kernel(step)
        ledger = Ledger(step.entry.function.span, workgroups=kernel.workgroups)
        scalars = single_scalars(kernel.flow.buffers, step.parameters)
        try:
            ports = Ports(session, options, scalars)
            setting = _setting(kernel, ports, constants or {}, keep)
            kept = {*keep, *ports.inputs, *(constants or ())}
            _run_trials(setting, ports, ledger, kept, shader, options, is_inferred)
        except InterpreterError as error:
            raise Mismatch(str(error), ledger.span) from None
    return summary([ledger], "wgpu" if shader else "builtin")


def diagnose(step: Step) -> tuple[Diagnostic, ...]:
    """Raise UndefinedResult if a sample of the dispatch shows one. Returns warnings."""
    kernel = Kernel(step)
    read = (variable.name for variable in kernel.flow.buffers if variable in kernel.flow.read)
    setting = Setting(kernel, Data(), {name: step.sizes.get(name, UNSIZED_BYTES) for name in read})
    try:
        _, trial = _first_trial(setting, 0, DIAGNOSED_WORKGROUPS, DIAGNOSED_STEPS)
    except UnknownSize:
        return ()
    trial.require_defined()
    return (*trial.warnings(), *filter(None, [trial.stall()]))


def _fixed(
    kernel: Kernel, constants: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray]
) -> Data:
    step = kernel.step
    fields = {each.name: each for each in step.parameters if each.values is None}
    return Data(
        {**constants, **{name: given[name] for name in given if name not in fields}},
        {name: given[name].view(STORED[fields[name].scalar]) for name in given if name in fields},
        {name: len(data) for name, data in constants.items() if name not in step.sizes},
    )


def _setting(
    kernel: Kernel, ports: Ports, constants: Mapping[str, np.ndarray], keep: Collection[str]
) -> Setting:
    """Whatever the kernel reads is drawn, even if the model does not take it."""
    step, names = kernel.step, list(kernel.flow.types)
    fields = [parameter.name for parameter in step.parameters if parameter.values is None]
    strays = [f"an input `{name}`" for name in ports.inputs if name not in names + fields]
    strays += [f"an output `{name}`" for name in ports.outputs if name not in names]
    if strays:
        detail = f"the model has {strays[0]}, and the kernel has no such buffer"
        raise Mismatch(detail, step.entry.function.span)
    fixed, drawn = _fixed(kernel, constants, ports.given()), {}
    for variable in kernel.flow.buffers:
        name = variable.name
        taken = ports.size(name) if name in ports.inputs else 0
        if name not in fixed.buffers and (taken or variable in kernel.flow.read or name in keep):
            drawn[name] = max(taken, step.sizes.get(name, 0)) or UNSIZED_BYTES
    return Setting(kernel, fixed, drawn)


def _first_trial(setting: Setting, seed: int, count: int, budget: float) -> tuple[Domain, Trial]:
    return find_domain(setting, sample(setting.kernel, seed, count), MIDDLE, seed, budget)


def _run_trials(
    setting: Setting,
    ports: Ports,
    ledger: Ledger,
    kept: Collection[str],
    shader: Shader | None,
    options: Options,
    is_inferred: bool,
) -> None:
    seed = options.seed
    domain, first = _first_trial(setting, seed, 0, LONGEST_RUN)
    fixed = {*setting.fixed.buffers, *setting.fixed.parameters}
    # A model that takes nothing must still be tried on whatever the kernel reads.
    is_given = fixed.issuperset(ports.inputs) if ports.inputs else not setting.drawn
    first.examine(ledger, promises_hold=is_given or not setting.draws_indices)
    if first.outcome.stalled:
        return
    further = _further_trials(setting, domain, first, seed, is_given)
    narrow = () if is_given else _narrow_trials(setting, domain, first, seed, ledger)
    for trial in chain([first], further, narrow, _whole_trial(first, ledger)):
        outcome = trial.outcome
        if outcome.stalled:
            continue
        try:
            outputs = _outputs(ports, trial)
        except InterpreterError:
            if not outcome.faults and not any(fault.steered for fault in outcome.dropped):
                raise
            cause = "no inputs were found that keep every index in range"
            ledger.obstacle = Diagnostic("warning", cause, ledger.span)
        else:
            trial.judge(ledger, outputs, kept, shader)
            if is_inferred and trial is first:
                require_covered(trial, outputs)
            if not setting.kernel.step.assume_finite:
                _judge_poisoned(trial, ports, ledger, kept)
    # A row of zeros must not settle a doubt, but a kernel may write only for its own constants.
    if not is_given and (not ledger.doubt() or ledger.is_empty):
        for trial in _hard_trials(setting, domain, first, ports, options, ledger.is_empty):
            try:
                trial.judge(ledger, _outputs(ports, trial), kept, shader=None)
            except InterpreterError:
                if not trial.may_be_undefined:
                    raise


def _outputs(ports: Ports, trial: Trial) -> dict[str, np.ndarray]:
    fields = {name: raw(values) for name, values in trial.data.parameters.items()}
    return ports.run(ports.feeds({**trial.data.buffers, **fields}))


def _judge_poisoned(trial: Trial, ports: Ports, ledger: Ledger, kept: Collection[str]) -> None:
    """What a sample leaves unread includes what all leave unread, so it is tried first."""
    if not (sick := poison.poisoned(trial, ports.inputs)):
        return
    try:
        sick.judge(replace(ledger, tallies=[]), _outputs(ports, sick), kept, shader=None)
    except (Mismatch, InterpreterError):
        if trial.is_whole:
            raise
        if whole := trial.completed():
            _judge_poisoned(whole, ports, ledger, kept)


def _further_trials(
    setting: Setting, domain: Domain, first: Trial, seed: int, is_given: bool
) -> Iterator[Trial]:
    """Each end of a dynamic parameter's range, and as many other styles as are cheap.

    Only a plain draw can convict the kernel: it may well have no result for ties, or at length 0.
    """
    kernel, steps = setting.kernel, first.outcome.steps
    dynamic = {each.name for each in kernel.step.parameters if each.maximum is not None}
    dynamic -= set(setting.fixed.parameters)
    overhead = sum(setting.drawn.values()) / BYTES_PER_STEP
    # Unless a run-time value steers it, a kernel reads the same bytes in every trial.
    probed = setting.drawn if dynamic or setting.sources(STEERING, floats=False) else ()

    def run(number: int, style: Style, reach: float, allowance: float) -> Trial:
        count = affordable(kernel, len(first.workgroups), steps, allowance)
        data = setting.draw(domain, style, reach, seed + number)
        workgroups = sample(kernel, seed + number, count)
        return Trial.run(kernel, data, workgroups, _budget_after(first), probed)

    if is_given:
        if not first.is_whole:
            yield (whole := run(1, Style.PLAIN, MIDDLE, STEP_BUDGET / 4))
            whole.require_defined(promises_hold=True)
        return
    if dynamic:
        longest = run(1, Style.PLAIN, 1.0, 0)
        if len(dynamic) == 1:  # two maxima need not be allowed at once
            longest.require_defined()
        yield longest
        yield run(2, Style.PLAIN, 0.0, 0)
    left = FURTHER_STEPS
    for number, (style, reach) in enumerate(OTHER_STYLES, 3):
        if steps + overhead > left:
            return
        trial = run(number, style, reach, left / 2 if style is Style.WIDE else 0)
        left -= trial.outcome.steps + overhead
        yield trial


def _narrow_trials(
    setting: Setting, domain: Domain, first: Trial, seed: int, ledger: Ledger
) -> Iterator[Trial]:
    """Tiny indices, for as long as nothing else has been conclusive.

    A kernel that guards its own indices keeps any value in bounds, so their range is found far too
    wide, and a small dispatch may discard every one that is drawn.
    """
    indices = setting.sources({Role.INDEX}, floats=False)
    if not indices:
        return
    cost = first.outcome.steps + sum(setting.drawn.values()) / BYTES_PER_STEP
    for number, width in enumerate(NARROW_WIDTHS):
        if not ledger.doubt() or number * cost > FURTHER_STEPS:
            return
        # Only the wide style spreads scattered indices over all of their range.
        data = setting.draw(domain.narrowed(indices, width), Style.WIDE, MIDDLE, seed + number)
        yield Trial.run(setting.kernel, data, first.workgroups, _budget_after(first))


def _whole_trial(first: Trial, ledger: Ledger) -> Iterator[Trial]:
    """Every workgroup, if those of the samples wrote nothing."""
    if ledger.is_empty and not first.is_whole and (whole := first.completed()):
        yield whole


def _hard_trials(
    setting: Setting, domain: Domain, first: Trial, ports: Ports, options: Options, is_idle: bool
) -> Iterator[Trial]:
    """Those that have a result. `is_idle`: no trial has written anything yet."""
    overhead = TRIAL_STEPS + sum(map(len, first.data.buffers.values())) / BYTES_PER_STEP
    shapes = {name: port.shape for name, port in ports.inputs.items()}
    marks = find_landmarks(setting.kernel)
    edges = Edges(setting, domain, first.data, shapes, marks)
    sizes = magnitudes(setting, first, marks, options.will_be_quantized)
    series = edges.of_values(), sizes, edges.of_places()
    guards = edges.of_guards() if is_idle else ()
    spent = 0.0
    for number, variation in enumerate(interleaved(guards, *series), 1):
        trial = first.varied(variation)
        if trial.is_as_defined_as(first):
            yield trial
        spent += trial.outcome.steps + overhead
        if spent > (MOST_HARD_STEPS if number < FEWEST_HARD else HARD_STEPS):
            return


def _budget_after(first: Trial) -> float:
    steps = first.outcome.steps
    return max(min(STEP_BUDGET, LONGEST_LOOP * steps + 1e5), 4 * steps)
