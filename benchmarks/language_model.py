"""SmolLM2's bundle on LiteRT-LM, beside llama.cpp on the GGUF file that it was compiled from.

The text is Ambrose Bierce's The Devil's Dictionary (1911, public domain),
from Debian's `dict-devil`.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks import language_engines
from benchmarks.measuring import Comparison, in_turns
from examples.gpt2.checkpoint import load_tokenizer
from examples.smollm.__main__ import CONTEXT, build
from examples.smollm.by_hand import Decoder
from examples.smollm.checkpoint import MODEL
from lowering.emit import read, serialize
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph

LENGTHS, PASSAGE = (128, 1024), 512
PARTS = "speed", "products", "perplexity"
# The notice and the preface come before this character.
FIRST_ENTRY = 20_000


def ask(python: str, engine: str, **task):
    command = [python, language_engines.__file__, engine]
    text = json.dumps({"context": CONTEXT, **task}, default=str)
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{engine} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def seconds(work, threads: int) -> float:
    """Of CPU on one thread. Idle threads spin, so with more it is the time on the clock."""
    return language_engines.timed(work)[1][threads == 1]


def bandwidth(threads: int) -> float:
    """The bytes a second at which so many threads read an array that no cache holds."""
    array = np.ones((threads, (1 << 26) // threads), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        times = [seconds(lambda: list(pool.map(np.max, array)), threads) for _ in range(8)]
    return array.nbytes / min(times)


def compare_speed(bundle: Path, tokens: list[int], threads: int, options) -> None:
    decode = read(bundle.with_suffix(".tflite").read_bytes()).signatures["decode"]
    caches = [port for key, port in decode.inputs.items() if key.startswith("kv_cache")]
    row_bytes = sum(4 * port.size for port in caches) // decode.inputs["mask"].size
    weights, tokenizer = bundle.with_name("weights.gguf"), load_tokenizer(MODEL)
    for length in LENGTHS:
        task = {"tokens": tokens[:length], "text": tokenizer.decode(tokens[:length])}
        task["threads"] = threads
        runs = [partial(ask, sys.executable, "litert-lm", model=bundle, **task)]
        peer = partial(ask, options.peer, "llama.cpp", model=weights, **task)
        runs += [partial(peer, flash=flash) for flash in (True, False)]
        ours, *peers = in_turns(runs, options.rounds)
        print(f"{threads} threads, {length} tokens, at a load of {os.getloadavg()[0]:.1f}")
        for part in "decode", "prefill":
            mine = [run[part][threads == 1] for run in ours]
            for name, theirs in zip(("flash attention", "plain attention"), peers, strict=True):
                both = Comparison(mine, [run[part][threads == 1] for run in theirs])
                print(f"  {part}, {name}: {both.describe('ms a token', 1e3)}")
        peaks = Comparison(*([run["memory"] for run in side] for side in (ours, peers[0])))
        print(f"  memory: {peaks.describe('MB', 1e-6)}")
        moved = bundle.stat().st_size + row_bytes * (length + language_engines.DECODED // 2)
        reached, most = moved / min(run["decode"][threads == 1] for run in ours), bandwidth(threads)
        print(
            f"  decoding reads {reached / 1e9:.1f} of {most / 1e9:.1f} GB/s = {reached / most:.0%}"
        )


def bare_products(graph: Graph, rows: int) -> Graph:
    """Only the products by the GGUF file's own weights, with nothing between them."""
    out, inputs, outputs = Builder(), {}, {}
    for op in graph.ops:
        if op.kind == "FULLY_CONNECTED" and op.operands[1].shape[1] >= 64:
            width = op.operands[1].shape[1]
            x = inputs.setdefault(f"x{width}", out.input([rows, width]))
            (y,) = out.copy(replace(op, foreign=None), [x, *op.operands[1:]])
            outputs[str(len(outputs))] = out.op("SLICE", y, [0, 0], [1, 1])
    return out.finish(inputs, outputs)


def time_products(bundle: Path, threads: int) -> None:
    graphs = read(bundle.with_suffix(".tflite").read_bytes()).signatures
    for name, rows in ("decode", 1), ("prefill", LENGTHS[0]):
        graph = bare_products(graphs[name], rows)
        interpreter = Interpreter(model_content=serialize(graph), num_threads=threads)
        random = np.random.default_rng(0)
        feeds = {key: random.random(port.shape, "f4") for key, port in graph.inputs.items()}
        interpreter.get_signature_runner()(**feeds)
        best = min(seconds(interpreter.invoke, threads) for _ in range(4 if rows > 1 else 32))
        print(f"{threads} threads, the bare products of {name}: {best / rows * 1e3:.3g} ms a token")


def compare_perplexity(bundle: Path, tokens: list[int], options) -> None:
    passages = np.reshape(tokens[: options.passages * PASSAGE], (-1, PASSAGE)).tolist()
    decoder, ours = Decoder(bundle.with_suffix(".tflite")), []
    for passage in passages:
        decoder.reset()
        for token, following in zip(passage, passage[1:], strict=False):
            logits = decoder.run("decode", [token]).ravel()
            ours.append(
                np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[following]
            )
    weights = bundle.with_name("weights.gguf")
    theirs = ask(options.peer, "llama.cpp", model=weights, passages=passages, threads=1)
    error = np.std(np.subtract(ours, theirs)) / len(ours) ** 0.5
    mine, its = np.exp(np.mean(ours)), np.exp(np.mean(theirs))
    print(
        f"perplexity of {len(ours)} tokens: {mine:.2f} / {its:.2f} = {mine / its:.3f} ± {error:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--peer", default=sys.executable, help="a Python with llama-cpp-python")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/dictd/devil.dict.dz"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--passages", type=int, default=12)
    parser.add_argument("--type", choices=["Q4_0", "Q8_0"], default="Q4_0")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/smollm"))
    options = parser.parse_args()
    if unknown := {*options.parts} - {*PARTS}:
        parser.error(f"there is no part {unknown.pop()}")
    parts, bundle = options.parts or PARTS, build(MODEL, options.type, options.output)
    size = bundle.stat().st_size / bundle.with_name("weights.gguf").stat().st_size
    print(f"the bundle is {size:.3f} times the GGUF file")
    text = gzip.decompress(options.text.read_bytes()).decode()[FIRST_ENTRY:]
    tokens = load_tokenizer(MODEL).encode(" ".join(text.split())).ids
    for threads in options.threads:
        if "speed" in parts:
            compare_speed(bundle, tokens, threads, options)
        if "products" in parts:
            time_products(bundle, threads)
    if "perplexity" in parts:
        compare_perplexity(bundle, tokens, options)


if __name__ == "__main__":
    main()
