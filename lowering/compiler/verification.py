"""Hands a program and its model to the verifier."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from lowering.compiler.listener import Listener
from lowering.compiler.options import Options
from lowering.compiler.program import Lowered, Program
from lowering.graph.ir import Shape
from lowering.launch.pipeline import Clear, Copy, Dispatch, subject_of, within
from lowering.runtimes.interpreter import Loaded
from lowering.verify import check, results
from lowering.verify.gpu import Shader
from lowering.verify.pipelines import commands


def verify_program(
    program: Program,
    model: bytes | Loaded,
    options: Options,
    listener: Listener,
    given: Mapping[str, np.ndarray] | None = None,
    resized: Mapping[str, Shape] | None = None,
    seed: int = 0,
) -> results.Verification:
    """`given` inputs replace random ones. With `resized`, the model runs at those input shapes."""
    pipeline = program.pipeline
    settings = results.Options(
        runtime=options.runtime,
        signature=pipeline.name,
        channels_last=frozenset(options.channels_last),
        shapes=resized or {},
        given=given or {},
        seed=seed,
        will_be_quantized=options.precision.is_all_integer,
    )
    if len(pipeline.commands) == 1 and not pipeline.manifest:
        step = program.steps[0]
        with within(step.dispatch):
            return check.verify_step(
                step.lifted.step,
                model,
                constants=program.flow.used_weights,
                keep=pipeline.inout,
                shader=_shader(step, options),
                options=settings,
                is_inferred=_is_inferred(program, step),
            )
    from lowering.verify.pipelines.whole import verify_pipeline

    return verify_pipeline(
        list(_commands(program, options)),
        model,
        constants=program.flow.used_weights,
        options=settings,
        progress=partial(listener.progress, "verifying"),
    )


def _is_inferred(program: Program, step: Lowered) -> bool:
    """From the kernel's own guards. An assumed dispatch is not meant to cover everything."""
    assumed = program.guess.assumptions if program.guess else {}
    is_assumed = any(("--dispatch", name) in assumed for name in ("", step.dispatch.entry.name))
    return step.dispatch.workgroups is None and not is_assumed


def _shader(step: Lowered, options: Options) -> Shader | None:
    if options.reference != "wgpu":
        return None
    return Shader(step.dispatch.kernel.module.text, step.lifted.overrides)


def _commands(program: Program, options: Options) -> Iterator[commands.Command]:
    for position, command in enumerate(program.pipeline.commands):
        match command:
            case Dispatch():
                step = program.steps[position]
                yield commands.Dispatch(
                    step.lifted.step,
                    step.fragment.graph,
                    subject_of([command]),
                    bindings=command.bind,
                    shader=_shader(step, options),
                    is_inferred=_is_inferred(program, step),
                )
            case Copy(source, target):
                size = program.flow.copies[position]
                yield Copy(replace(source, size=size), replace(target, size=size))
            case Clear():
                yield command
