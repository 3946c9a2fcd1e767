"""The LiteRT interpreter, with XNNPACK."""

from __future__ import annotations

from lowering.runtimes.channel import Arrays
from lowering.runtimes.interpreter import InterpreterError, Session
from lowering.runtimes.outcome import Outcome, Refused, Runs, installed


def attempt(config: str, model: bytes, runs: Runs) -> Outcome:
    try:
        with Session(model) as session:
            outputs: list[Arrays] = [session.run(feeds, key) for key, feeds in runs]
    except InterpreterError as error:
        raise Refused(error.cause) from None
    return Outcome(installed("ai-edge-litert", ""), outputs)
