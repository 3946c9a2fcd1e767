"""All that `--prefill` and `--chat` add to a compile, once the one-token step is verified."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field, fields, replace
from typing import Any

from grammar.diagnostics import BadInput, Diagnostic, Unsupported
from grammar.frozen import frozen
from lowering.compiler.listener import Listener
from lowering.compiler.model import Bounds, Model, Signature
from lowering.compiler.options import Options
from lowering.devices.rewrites.portable import portable
from lowering.emit import serialize
from lowering.language import bundle, checking
from lowering.language.signatures import DECODE, Decoder, decoder_of
from lowering.language.vocabulary import Vocabulary
from lowering.runtimes.interpreter import Session, load

Emit = Callable[[Sequence[Signature]], bytes]


@frozen
class Derived(Signature):
    """A signature that was made from the step's graph, and not from a pipeline of its own."""

    key: str = DECODE
    limits: Bounds = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.key

    @property
    def bounds(self) -> Bounds:
        return self.limits


def language_model(step: Signature, emit: Emit, options: Options, listener: Listener) -> Model:
    settings = options.language
    assert settings is not None
    listener.progress("making prefills", 0, 1)
    try:
        decoder = decoder_of(step.graph, step.bounds, settings, for_cpu=not options.targets)
    except Unsupported as error:
        message = f"no prefill can be made: {error}"
        error.diagnostic = replace(error.diagnostic, message=message)
        raise
    listener.show(Diagnostic("info", _summary(decoder)))
    if settings.vocabulary and (words := settings.vocabulary.size) > decoder.step.logits.size:
        raise BadInput(
            f"the tokenizer in {settings.vocabulary.origin} has {words:,} tokens, "
            f"but the model has {decoder.step.logits.size:,} logits",
            help="give --chat the files of this model",
        )
    shared = {each.name: getattr(step, each.name) for each in fields(Signature)}
    limits = {"tokens": decoder.step.logits.size - 1, "input_pos": decoder.step.context - 1}
    signatures: list[Signature] = []
    for key, graph in decoder.graphs.items():
        is_portable = decoder.rows and not options.targets
        own: dict[str, Any] = {
            "graph": portable(graph, is_final=True) if is_portable else graph,
            "resizable": None,
        }
        if key != DECODE:
            own |= {"misses": (), "accuracy": None, "precision_plan": None}
        signatures.append(Derived(**(shared | own), key=key, limits=limits))
    data = emit(signatures)
    if options.verify == "load":
        load(data, runtime=options.runtime)
    elif options.verify == "run":
        listener.progress("verifying the prefills", 0, 1)
        with (
            Session(serialize(checking.step_graph(decoder)), runtime=options.runtime) as one,
            Session(data, runtime=options.runtime) as many,
        ):
            listener.show(Diagnostic("info", str(checking.compare(decoder, one, many))))
    if not options.targets:
        return Model(data, tuple(signatures))
    from lowering.compiler.fitting import for_devices

    fitted = for_devices(signatures, emit, options, listener)
    return Model(fitted.data, tuple(fitted.signatures))


def bundled(model: Model, vocabulary: Vocabulary) -> bytes:
    first = model.signatures[0]
    grows = "mask" in first.graph.inputs
    return bundle.bundle(model.data, vocabulary, first.bounds["input_pos"] + 1, only_cpu=grows)


def _summary(decoder: Decoder) -> str:
    step = decoder.step
    roles = ", ".join(f"`{key}` as the {role}" for key, role in step.roles.items())
    caches = f"{len(decoder.slots)} caches of {'' if decoder.rows else 'up to '}{step.context}"
    return f"took {roles}; made {', '.join(decoder.graphs)}, with {caches} tokens"
