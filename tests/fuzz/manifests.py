"""Damages a manifest and compiles it. Anything but a model or a message is a fault.

python -m tests.fuzz.manifests --seconds 600
"""

import random
import re
import tempfile
from pathlib import Path

import numpy as np

import nxpu
from grammar.diagnostics import CompilerBug
from tests.fuzz.campaign import fuzz, option_parser
from tests.fuzz.mutations import mutate
from tests.support.kernels import ADD, BUMP, LOOKUP, PLACE

KERNELS = {"add": ADD, "bump": BUMP, "lookup": LOOKUP, "place": PLACE}
MANIFEST = """outputs = ["out", "cache"]
inout = ["cache"]
shapes = { cache = [2, 4], table = [8] }
dynamic = { position = 4 }
weights = "weights"

[[step]]
clear = { buffer = "arena", offset = 0, size = 64 }

[[step]]
kernel = "add.wgsl"
entry = "main"
dispatch = [1, 1]
params = { n = 4 }
overrides = {}
defines = { A = 1 }
bind = { a = "x", "0.1" = "table", y = { buffer = "arena", offset = 16, size = 16 } }

[[step]]
kernel = "bump.wgsl"
params = { p.n = 6 }
bind = { y = { buffer = "arena", offset = 8 } }

[[step]]
copy = { from = "arena", from_offset = 8, to = "moved", to_offset = 0, size = 32 }

[[step]]
kernel = "place.wgsl"
params = { n = 4, at = "position" }
bind = { x = "moved", y = "cache" }

[[step]]
kernel = "lookup.wgsl"
params = { n = 2 }
bind = { table = "moved", y = "out" }
"""
NAME = re.compile(r'"(?:arena|x|table|moved|cache|out)"')
NUMBER = re.compile(r"(?<== )\d+")
VALUE = re.compile(r'(?<== )("[^"]*"|\d+|\[[^\]]*\]|\{[^{}]*\})')
ODD_VALUES = [
    *("0", "-1", "1.5", "true", "nan", "1979-05-27", "2147483647", "8589934592", "9" * 20),
    *('""', '"a\\u0000b"', '"../x"', '"0x10"', '"weights"', '"."'),
    *("[]", "{}", "[[1]]", "[{}]", "{a=1}", '["x",1]'),
]


def mutated(rng):
    """Most edits keep the manifest readable, so that they reach the linker."""
    text = MANIFEST
    for _ in range(rng.choice([1, 1, 2, 4])):
        pattern, choices = rng.choice(
            [
                (NAME, NAME.findall(MANIFEST)),
                (NUMBER, ["0", "1", "2", "3", "4", "6", "8", "12", "16", "24", "32", "40"]),
                (VALUE, ODD_VALUES),
                (re.compile(r"(?m)^\w+ = .*$"), [""]),
                (None, None),
            ]
        )
        if pattern is None:
            text = mutate(text, rng)
        elif places := list(pattern.finditer(text)):
            place = rng.choice(places)
            text = text[: place.start()] + rng.choice(choices) + text[place.end() :]
    return text


def prepare(folder):
    for name, source in KERNELS.items():
        (folder / f"{name}.wgsl").write_text(source)
    (folder / "weights").mkdir()
    np.save(folder / "weights/table.npy", np.arange(8.0))


def trial(folder, seed):
    (folder / "net.toml").write_text(mutated(random.Random(seed)), encoding="utf-8")
    try:
        nxpu.compile(folder / "net.toml")
    except CompilerBug:
        raise
    except nxpu.CompileError:
        return "message"
    return "model"


def main():
    options = option_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        fuzz(lambda number: trial(Path(folder), number), options)


if __name__ == "__main__":
    main()
