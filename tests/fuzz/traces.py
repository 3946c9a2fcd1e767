"""Fuzz the trace reader and inference: any file gives a valid manifest or a CompileError.

python -m tests.fuzz.traces --seconds 600 [more .nxtrace seeds]
"""

import argparse
import io
import random
import time
import tomllib
from collections import Counter
from pathlib import Path, PurePosixPath

from grammar.diagnostics import CompileError
from nxpu_cli.capture.choices import Choices
from nxpu_cli.capture.folder import MANIFEST, files_of, samples_of
from nxpu_cli.capture.inference import infer
from nxpu_cli.capture.summary import summarize
from nxpu_cli.capture.trace import read_trace
from tests.support.traces import decode, doubling_records, mutated


def trial(records, seed):
    data = mutated(records, random.Random(seed))
    try:
        trace = read_trace(io.BytesIO(data), "fuzz")
    except CompileError:
        return "refused by the reader"
    try:
        program = infer(trace, Choices())
    except CompileError:
        return "refused by inference"
    samples = samples_of(program)
    summarize(program, samples, Choices())
    files = files_of(program, samples)
    assert tomllib.loads(files[PurePosixPath(MANIFEST)].decode())["outputs"]
    assert not any(path.is_absolute() or ".." in path.parts for path in files)
    return "recording"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the first random seed")
    options = parser.parse_args()
    corpus = [doubling_records(), *(decode(path.read_bytes()) for path in options.seeds)]
    outcomes, seed, end = Counter(), options.first, time.monotonic() + options.seconds
    while time.monotonic() < end:
        try:
            outcomes[trial(corpus[seed % len(corpus)], seed)] += 1
        except Exception as error:
            outcomes["FAULT"] += 1
            print(f"seed {seed}: {error!r}", flush=True)
        seed += 1
    print(dict(outcomes))
    raise SystemExit(bool(outcomes["FAULT"]))


if __name__ == "__main__":
    main()
