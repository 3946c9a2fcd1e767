"""The long run: python -m tests.differential --count 5000 --seed 0

Kernel n is the same in every run, so `--seed n --count 1 --shrink` repeats and reduces a fault.
"""

import argparse
import gc
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from tests.differential.compare import find_fault, generate
from tests.differential.shrink import shrunk


def save(case, fault, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    summary = " ".join(fault.detail.split())
    path.write_text(f"// {fault.kind}: {summary}\n// {case.command(path)}\n{case.text}")
    if case.constants:
        np.savez(path.with_suffix(".npz"), **{name: case.arrays[name] for name in case.constants})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first kernel")
    parser.add_argument("--out", type=Path, default=Path("build/differential"))
    parser.add_argument("--shrink", action="store_true", help="reduce each failing kernel")
    arguments = parser.parse_args()
    gc.set_threshold(100_000, 20, 20)  # as the command line does
    tally = Counter()
    for number in range(arguments.seed, arguments.seed + arguments.count):
        case = generate(number)
        fault = find_fault(case)
        tally[fault.kind if fault else "agreed"] += 1
        if fault:
            print(f"{number} {fault.kind}: {fault.detail}", flush=True)
            if arguments.shrink and fault.kind not in ("generator", "hang", "ops"):
                case = shrunk(case, fault)
            save(case, fault, arguments.out / f"{number}.wgsl")
    print(", ".join(f"{count} {kind}" for kind, count in tally.most_common()))
    return int(tally["agreed"] != arguments.count)


if __name__ == "__main__":
    sys.exit(main())
