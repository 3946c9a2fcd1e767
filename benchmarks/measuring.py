"""Measurements that hold on a busy machine: CPU time, taken in turns, with its spread."""

import os
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.recording_memory import tree_bytes

Command = Sequence[str | Path]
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


def in_turns(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> Comparison:
    """Each goes first in every other round."""
    sides: list[tuple[Callable[[], float], list[float]]] = [(ours, []), (theirs, [])]
    for number in range(rounds):
        for measure, results in reversed(sides) if number % 2 else sides:
            results.append(measure())
    return Comparison(sides[0][1], sides[1][1])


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


def process_seconds(command: Command) -> float:
    """User and system time, of the process and of its children."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def peak_bytes(command: Command) -> int:
    """The process's peak resident size, or its whole tree's proportional size if that is more."""
    samples = [0]

    def watch(process: subprocess.Popen) -> None:
        while process.poll() is None:
            main_thread = Path(f"/proc/{process.pid}/task/{process.pid}")
            status = (main_thread / "status").read_text()
            samples.extend(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status))
            if (main_thread / "children").read_text():
                samples.append(tree_bytes(process.pid))
            time.sleep(0.02)

    run(command, watch)
    return max(samples)


def compare_processes(title: str, ours: Command, theirs: Command, rounds: int) -> None:
    """Memory is measured first and apart: sampling it costs time, and that run fills the caches."""
    run(ours)
    memory = Comparison([peak_bytes(ours)], [peak_bytes(theirs)])
    seconds = in_turns(lambda: process_seconds(ours), lambda: process_seconds(theirs), rounds)
    print(f"{title}\n  time    {seconds.describe('s')}")
    print(f"  memory  {memory.describe('MB', 1e-6)}", flush=True)
