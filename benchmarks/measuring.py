"""Measurements that hold on a busy machine: CPU time, taken in turns, with its spread."""

import os
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

Command = Sequence[str | Path]
Figure = TypeVar("Figure")
BYTECODE = Path(__file__).parents[1] / "build" / "bytecode"


@dataclass(frozen=True)
class Comparison:
    """Measurements in pairs, each pair from one round."""

    ours: Sequence[float]
    theirs: Sequence[float]

    def describe(self, unit: str, scale: float = 1) -> str:
        ours, theirs = min(self.ours), min(self.theirs)
        text = f"{ours * scale:.4g} / {theirs * scale:.4g} {unit} = {ours / theirs:.3f}"
        if len(self.ours) == 1:
            return text
        ratios = [a / b for a, b in zip(self.ours, self.theirs, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        return f"{text} at best; by round {middle:.3f} (quartiles {low:.3f} and {high:.3f})"


def in_turns(measures: Sequence[Callable[[], Figure]], rounds: int) -> list[list[Figure]]:
    """The results of each measure. Every other round takes them in reverse."""
    sides: list[tuple[Callable[[], Figure], list[Figure]]] = [(each, []) for each in measures]
    for number in range(rounds):
        for measure, results in reversed(sides) if number % 2 else sides:
            results.append(measure())
    return [results for _, results in sides]


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def run(command: Command, watch: Callable[[subprocess.Popen], None] | None = None) -> None:
    """Runs with bytecode cached, as an installed package's is. Output is shown only on failure."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(BYTECODE)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
            if watch:
                watch(process)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read()}")


def tree_bytes(pid: int | str) -> int:
    """The proportional set size of a process and all below it."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for task in tasks for child in task.read_text().split()]
    except OSError:
        return 0
    own = sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return own + sum(map(tree_bytes, children))


def cost(command: Command) -> tuple[float, int]:
    """The CPU seconds and the peak bytes of a process and its children.

    The peak is the process's own resident size, or its tree's proportional size if that is more.
    """
    samples = [0]

    def watch(process: subprocess.Popen) -> None:
        main_thread = Path(f"/proc/{process.pid}/task/{process.pid}")
        while process.poll() is None:
            status = (main_thread / "status").read_text()
            samples.extend(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status))
            if (main_thread / "children").read_text():
                samples.append(tree_bytes(process.pid))
            time.sleep(0.02)

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(command, watch)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, max(samples)


def compare_processes(commands: Mapping[str, Command], peer: Command, rounds: int) -> None:
    """Prints the cost of each command, under its title, as a ratio to the peer's."""
    measures = [partial(cost, command) for command in (*commands.values(), peer)]
    *ours, theirs = (list(zip(*costs, strict=True)) for costs in in_turns(measures, rounds))
    for title, (seconds, peaks) in zip(commands, ours, strict=True):
        print(f"{title}\n  time    {Comparison(seconds, theirs[0]).describe('s')}")
        print(f"  memory  {Comparison(peaks, theirs[1]).describe('MB', 1e-6)}", flush=True)
