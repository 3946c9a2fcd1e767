"""One run of LiteRT-LM or llama.cpp for `language_model`, in a process of its own.

It imports nothing of nxpu, so that llama.cpp may be in another environment. It reads its task as
JSON, and writes its figures as JSON.
"""

import json
import re
import sys
import time
from pathlib import Path

DECODED = 32


def timed(work) -> tuple[object, list[float]]:
    """The result, and the seconds on the clock and of CPU."""
    clocks = time.perf_counter, time.process_time
    starts = [clock() for clock in clocks]
    return work(), [clock() - start for clock, start in zip(clocks, starts, strict=True)]


def litert_lm_run(task: dict) -> tuple[list[float], list[float], int]:
    import litert_lm

    backend = litert_lm.Backend.CPU(thread_count=task["threads"])
    engine = litert_lm.Engine(task["model"], backend, enable_benchmark=True)
    greedy = litert_lm.SamplerConfig(top_k=1)
    for text, count in ("To warm up", 2), (task["text"], DECODED):
        with engine.create_session(
            apply_prompt_template=False, sampler_config=greedy, max_output_tokens=count
        ) as session:
            _, prefill = timed(lambda: session.run_prefill([text]))  # noqa: B023
            _, decode = timed(session.run_decode)
            counts = session.get_benchmark_info()
    assert counts.last_prefill_token_count == len(task["tokens"])
    return prefill, decode, counts.last_decode_token_count


def llama(task: dict, **options):
    import llama_cpp

    threads = {"n_threads": task["threads"], "n_threads_batch": task["threads"]}
    options |= {"n_ctx": task["context"], "flash_attn": task.get("flash", True)}
    return llama_cpp.Llama(task["model"], verbose=False, **threads, **options)


def llama_cpp_run(task: dict) -> tuple[list[float], list[float], int]:
    import llama_cpp
    import numpy as np

    model = llama(task)

    def generate(count: int) -> None:
        for _ in range(count):
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            model.eval([int(np.ctypeslib.as_array(logits, [model.n_vocab()]).argmax())])

    for tokens, count in (task["tokens"][:3], 2), (task["tokens"], DECODED):
        model.reset()
        _, prefill = timed(lambda: model.eval(tokens))  # noqa: B023
        _, decode = timed(lambda: generate(count))  # noqa: B023
    return prefill, decode, DECODED


def speed(run, task: dict) -> dict:
    prefill, decode, decoded = run(task)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "prefill": [seconds / len(task["tokens"]) for seconds in prefill],
        "decode": [seconds / decoded for seconds in decode],
        "memory": 1024 * int(peak),
    }


def llama_cpp_surprise(task: dict) -> list[float]:
    """Minus the logarithm of the probability of each token but a passage's first."""
    from numpy import logaddexp

    model, found = llama(task, logits_all=True), []
    for tokens in task["passages"]:
        model.reset()
        model.eval(tokens)
        pairs = zip(model.scores, tokens[1:], strict=False)
        found += [float(logaddexp.reduce(row, dtype=float) - row[token]) for row, token in pairs]
    return found


if __name__ == "__main__":
    given = json.load(sys.stdin)
    runs = {"litert-lm": litert_lm_run, "llama.cpp": llama_cpp_run}
    is_scoring = "passages" in given
    print(json.dumps(llama_cpp_surprise(given) if is_scoring else speed(runs[sys.argv[1]], given)))
