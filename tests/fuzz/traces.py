"""Fuzz the trace reader and inference: any file gives a valid manifest or a CompileError.

python -m tests.fuzz.traces --seconds 600 [more .nxtrace seeds]
"""

import io
import random
import tomllib
from pathlib import Path, PurePosixPath

from grammar.diagnostics import CompileError
from lowering.recording.folder import MANIFEST, files_of, samples_of
from lowering.recording.inference.choices import Choices
from lowering.recording.inference.routine import infer
from lowering.recording.summary import summarize
from lowering.recording.traces.reader import read_trace
from tests.fuzz.campaign import fuzz, option_parser
from tests.support.traces import decode, doubling_records, mutated


def trial(records, seed):
    data = mutated(records, random.Random(seed))
    try:
        trace = read_trace(io.BytesIO(data), "fuzz")
    except CompileError:
        return "refused by the reader"
    try:
        program = infer(trace, Choices(), lambda *_: None)
    except CompileError:
        return "refused by inference"
    samples = samples_of(program)
    summarize(program, samples, Choices())
    files = files_of(program, samples)
    assert tomllib.loads(files[PurePosixPath(MANIFEST)].decode())["outputs"]
    assert not any(path.is_absolute() or ".." in path.parts for path in files)
    return "recording"


def main():
    parser = option_parser(__doc__)
    parser.add_argument("seeds", nargs="*", type=Path)
    options = parser.parse_args()
    corpus = [doubling_records(), *(decode(path.read_bytes()) for path in options.seeds)]
    fuzz(lambda number: trial(corpus[number % len(corpus)], number), options)


if __name__ == "__main__":
    main()
