"""The command line and the loop that the fuzzers share."""

import argparse
import signal
import time
import traceback
from collections import Counter
from pathlib import Path

HANG_SECONDS = 10


def option_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    return parser


def _hang(*_):
    # Not a TimeoutError: that is an OSError, which a reader would turn into a message.
    raise AssertionError(f"still running after {HANG_SECONDS} s of CPU time")


def fuzz(trial, options):
    """Counts the outcomes of `trial(number)`, and exits. An exception or a hang is a fault."""
    signal.signal(signal.SIGVTALRM, _hang)
    outcomes, end = Counter(), time.monotonic() + options.seconds
    while time.monotonic() < end:
        number = options.first + outcomes.total()
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
        try:
            outcome = trial(number)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcome = f"FAULT: {type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            if outcome not in outcomes:
                print(f"case {number}:\n{traceback.format_exc(limit=-3)}", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        outcomes[outcome] += 1
    print(f"{outcomes.total():,} cases: {dict(outcomes)}")
    raise SystemExit(any(outcome.startswith("FAULT") for outcome in outcomes))
