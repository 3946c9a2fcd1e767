"""Compares the written model with the verified step, both run by the interpreter.

A prefill is the step repeated if, for each token, the step writes the same row when it is given the
rows that the prefill wrote before it, and if no other row changes. `decode` is held to the step at
the same tokens. Rows that are not filled hold large numbers, so that reading one shows.

Where activations are rounded to int8, a last bit now and then changes a whole step, and later
layers magnify that. A token is then compared only up to the first result that it moves, which must
still be near. A fault, unlike a last bit, moves every token: so in each signature some token must
match closely through the first layers.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from grammar.diagnostics import CompilerBug
from grammar.frozen import frozen
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph
from lowering.language.roles import logits_of
from lowering.language.signatures import DECODE, Decoder, Slot
from lowering.runtimes.interpreter import Loaded

Arrays = dict[str, np.ndarray]

# Tokens are compared until the caches that were passed for them add up to so many bytes.
BYTES_PASSED = 1 << 27
FEWEST_TOKENS, MOST_TOKENS = 2, 16
GROWING_COUNT = 9
UNFILLED = 100.0
LEAST_DECIBELS, LEAST_ROUNDED_DECIBELS = 70.0, 12.0
# The keys and values of two layers, the second of which follow an attention.
FIRST_RESULTS = 4


@frozen
class Agreement:
    tokens: int
    decibels: float

    def __str__(self) -> str:
        closeness = "exactly" if self.decibels == np.inf else f"to {self.decibels:.0f} dB"
        return f"prefill and decode match the step at {self.tokens} tokens, {closeness}"


def step_graph(decoder: Decoder) -> Graph:
    """The step to compare with. Its logits are an output even if it gave only their ARG_MAX."""
    source, roles = decoder.step.source, decoder.step.roles
    (key,) = (key for key in roles if roles[key] == "logits")
    return replace(source, outputs={**source.outputs, key: logits_of(source, key)})


def compare(decoder: Decoder, step: Loaded, model: Loaded) -> Agreement:
    """Raises CompilerBug if they differ."""
    trial = _Trial(decoder, step, model)
    context = decoder.step.context
    prefills = [name for name in decoder.graphs if name != DECODE]
    for name in prefills:
        width = decoder.graphs[name].inputs["input_pos"].size if decoder.rows else GROWING_COUNT
        count = min(width, context)
        trial.prefill(name, min(1, context - count), count, count if not decoder.rows else width)
    # At the very end, and with a prompt that the runtime has padded.
    width = width if decoder.rows else 2
    count = min(max(width // 2, 2), width, context)
    trial.prefill(prefills[-1], context - count, count, width if decoder.rows else count)
    for name in decoder.graphs.keys() - trial.matched:
        raise CompilerBug(f"`{name}` differs from the step in its first layers, at every token")
    return Agreement(trial.tokens, trial.worst)


class _Trial:
    def __init__(self, decoder: Decoder, step: Loaded, model: Loaded) -> None:
        self._decoder, self._step, self._model = decoder, step, model
        self._random, self.tokens, self.worst = np.random.default_rng(0), 0, float("inf")
        ops = [op for graph in decoder.graphs.values() for op in graph.ops]
        self._rounds = any(
            op.output.dtype == "float16"
            or op.kind == "ROUND"  # the kernels' own rounding of activations
            or (op.kind == "FULLY_CONNECTED" and op.operands[1].quantization)
            for op in ops
        )
        decode = decoder.graphs[DECODE]
        ranks = {op.output: rank for rank, op in enumerate(decode.ops)}
        self._order = sorted(decoder.slots, key=lambda key: ranks[decode.outputs[key]])
        self.matched: set[str] = set()

    def prefill(self, name: str, start: int, count: int, width: int) -> None:
        """`count` tokens from the position `start`, padded to `width`."""
        decoder, end = self._decoder, start + count
        tokens = self._random.integers(decoder.step.logits.size, size=count)
        rows = decoder.rows or end + 1
        before = {key: self._draw(slot, rows, start) for key, slot in decoder.slots.items()}
        after = self._run(name, tokens, start, width, before)
        for key in decoder.slots:
            for others in slice(start), slice(start + width, None):
                if not np.array_equal(before[key][:, others], after[key][:, others]):
                    raise CompilerBug(f"`{name}` changes rows of `{key}` that are not its tokens'")
        passed = sum(4 * tensor.size for tensor in decoder.step.caches.values())
        most = np.clip(BYTES_PASSED // passed, FEWEST_TOKENS, MOST_TOKENS)
        chosen = np.unique(np.linspace(start, end - 1, most).astype(int)).tolist()
        spare = [position for position in range(start, end) if position not in chosen]
        for position in [*chosen, *spare[:MOST_TOKENS]]:
            if position not in chosen and {name, DECODE} <= self.matched:
                break
            token = tokens[position - start : position - start + 1]
            state = {
                key: np.concatenate([after[key][:, :position], before[key][:, position:]], axis=1)
                for key in before
            }
            wanted = self._run_step(int(token[0]), position, state)
            for signature, results in (
                (name, after),
                (DECODE, self._run(DECODE, token, position, 1, state)),
            ):
                found = {key: results[key][:, position] for key in self._order}
                found |= {"logits": results["logits"]} if signature == DECODE else {}
                self._expect(signature, position, found, wanted)
            self.tokens += 1

    def _draw(self, slot: Slot, rows: int, filled: int) -> np.ndarray:
        heads, depth = slot.cache.elements.shape
        values = self._random.random((heads, rows, depth), np.float32) - np.float32(0.5)
        values[:, filled:] *= UNFILLED
        port = self._decoder.step.caches[slot.cache.port]
        values = values.astype(port.dtype).astype(np.float32)
        # Heads that read the same cells hold the same values.
        _, first, own = np.unique(slot.cache.cells[:, 0, 0], return_index=True, return_inverse=True)
        return values[first[own]] if len(first) < heads else values

    def _run(self, name: str, tokens: np.ndarray, start: int, width: int, state: Arrays) -> Arrays:
        """Caches go in and come out as [heads, rows, depth]."""
        slots, padding = self._decoder.slots, (0, width - len(tokens))
        positions = np.pad(start + np.arange(len(tokens)), padding).astype(np.int32)
        feeds = {"tokens": np.pad(tokens, padding).astype(np.int32)[None], "input_pos": positions}
        feeds |= {key: _turned(state[key], slot)[None] for key, slot in slots.items()}
        if not self._decoder.rows:
            feeds["mask"] = causal_mask(positions, next(iter(state.values())).shape[1])
        results = self._model.run(feeds, name)
        return results | {key: _turned(results[key][0], slot) for key, slot in slots.items()}

    def _run_step(self, token: int, position: int, state: Arrays) -> Arrays:
        step, slots = self._decoder.step, self._decoder.slots
        feeds = evaluate(step.adapter, {"token": np.array(token), "position": np.array(position)})
        feeds |= {key: np.zeros(port.shape, port.dtype) for key, port in step.caches.items()}
        for key, slot in slots.items():
            cells = slot.cache.cells[:, : state[key].shape[1]]
            feeds[slot.cache.port].reshape(-1)[cells] = state[key][:, : cells.shape[1]]
        results = self._step.run(feeds)
        (logits,) = (key for key in step.roles if step.roles[key] == "logits")
        caches = {key: slot.cache for key, slot in slots.items()}
        rows = {key: results[c.port].ravel()[c.cells[:, position]] for key, c in caches.items()}
        return {**rows, "logits": results[logits]}

    def _expect(self, signature: str, position: int, found: Arrays, wanted: Arrays) -> None:
        """`found` is in the order in which it is computed."""
        for number, key in enumerate(found, 1):
            decibels = _decibels(found[key], wanted[key])
            least = LEAST_ROUNDED_DECIBELS if self._rounds else LEAST_DECIBELS
            if not decibels >= least:
                raise CompilerBug(
                    f"at position {position}, `{signature}` writes another `{key}` than the step: "
                    f"{decibels:.0f} dB, where {least:.0f} are needed"
                )
            self.worst = min(self.worst, decibels)
            if decibels < LEAST_DECIBELS:
                return
            if number == min(FIRST_RESULTS, len(found)):
                self.matched.add(signature)


def _decibels(found: np.ndarray, wanted: np.ndarray) -> float:
    found, wanted = found.ravel().astype(np.float64), wanted.ravel().astype(np.float64)
    # A program may forbid tokens, with logits of minus infinity.
    differs = found != wanted
    noise = np.square(found[differs] - wanted[differs]).sum()
    signal = np.square(wanted[np.abs(wanted) < 1e9]).sum()
    with np.errstate(all="ignore"):
        return float(10 * np.log10(signal / noise)) if differs.any() else np.inf


def causal_mask(positions: np.ndarray, rows: int) -> np.ndarray:
    seen = np.arange(rows) <= positions[:, None]
    return np.where(seen, 0, -1e38).astype(np.float32)[None, None]


def _turned(array: np.ndarray, slot: Slot) -> np.ndarray:
    return array if slot.axis == 2 else array.swapaxes(1, 2)
