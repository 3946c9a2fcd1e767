"""Fuzz the front end: any text gives a well-formed module or a CompileError with a true place.

python -m tests.fuzz.front_end checker --seconds 600 [more seed files or folders]
"""

import random
from pathlib import Path

from grammar import ir
from grammar.constants.numbers import ABSTRACTS, scalar_of
from grammar.diagnostics import CompileError
from grammar.frontend import load
from grammar.printer import format_module
from grammar.specialize import specialize
from grammar.text import decode
from grammar.walk import reachable
from tests.fuzz.campaign import fuzz, option_parser
from tests.fuzz.mutations import NUMBERS, ODD, mutate, random_kernel

SEEDS = Path(__file__).parent / "seeds"
TARGETS = {
    "checker": [SEEDS / "statements.wgsl", SEEDS / "expressions.wgsl"],
    "preprocessor": [SEEDS / "template.wgsl"],
}
ENCODINGS = ["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-be"]
OVERRIDE_VALUES = [0, 1, 3, 64, -1, 2**32, 0.5, 1e30, True, float("nan")]


def trial(target, seeds, number):
    """Run the case with this number. Returns what became of it, or raises on a fault."""
    rng = random.Random(f"{target} {number}")
    path = rng.choice(seeds)
    text = mutate(path.read_text("utf-8"), rng, edits=rng.choice([1, 1, 1, 2, 3, 10]))
    if target == "checker" and rng.random() < 0.5:
        text = random_kernel(rng)
    data = bytearray(text.encode(rng.choice(ENCODINGS)))
    if data and rng.random() < 0.03:
        data[rng.randrange(len(data))] = rng.randrange(256)
    defines = draw_defines(text, rng) if target == "preprocessor" else {}
    try:
        module = load(decode(bytes(data), str(path)), str(path), defines=defines)
        format_module(module)
        for entry in module.entry_points:
            chosen = [one for one in entry.overrides if rng.random() < 0.5]
            check_entry(specialize(entry, {one: rng.choice(OVERRIDE_VALUES) for one in chosen}))
    except CompileError as error:
        span = error.diagnostic.span
        assert span is not None and span.line >= 1 and span.column >= 1
        assert not span.text or span.column <= len(span.text) + 1
        return type(error).__name__
    return "accepted"


def draw_defines(text, rng):
    names = sorted({word for word in text.split() if word.isupper() and word.isidentifier()})
    defines = {"X": "3"}
    for name in rng.sample(names, min(len(names), rng.randint(0, 4))):
        defines[name] = rng.choice(["", "", "4", *rng.choices([*names, *ODD, *NUMBERS], k=2)])
    return defines


def check_entry(entry):
    assert min(entry.local_size) >= 1
    for node in reachable(entry.function):
        assert not isinstance(node, ir.OverrideUse)
        if isinstance(node, ir.Expression):
            assert scalar_of(node.type) not in ABSTRACTS
        if isinstance(node, ir.Store):
            assert node.pointer.type.target == node.value.type
        if isinstance(node, ir.Address) and node.variable.space != "function":
            assert node.variable in entry.variables


def main():
    parser = option_parser(__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seeds", nargs="*", type=Path)
    options = parser.parse_intermixed_args()
    extra = [one for path in options.seeds for one in sorted(path.rglob("*.wgsl")) or [path]]
    own = TARGETS[options.target]
    seeds = own * max(1, len(extra) // len(own)) + extra
    fuzz(lambda number: trial(options.target, seeds, number), options)


if __name__ == "__main__":
    main()
