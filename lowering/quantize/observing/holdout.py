"""Divides the samples, so that accuracy is never measured on one that shaped the model.

64 samples:  48 calibrate the model, and 16 measure it.
 8 samples:  all calibrate it. Stand-in models are calibrated on 6, and measured on the other 2.
 1 sample:   it calibrates the model, and there is no figure.
"""

from __future__ import annotations

import hashlib

from grammar.frozen import frozen
from lowering.quantize.observing.samples import Samples

MOST_MEASURED = 32
# One sample in this many is set aside.
SHARE = 4
# With fewer samples than this, none can be spared.
PLENTY = 16


@frozen
class Division:
    """`held_out` is for the model itself. Failing that, each of the `folds` is for a stand-in."""

    fitting: Samples
    held_out: Samples | None = None
    folds: tuple[Samples, ...] = ()


def divide(samples: Samples, *, is_cheap: bool) -> Division:
    """Only a model that `is_cheap` to calibrate gets more than one stand-in."""
    samples = _distinct(samples)
    if len(samples) >= PLENTY:
        held_out = samples.at_most(min(len(samples) // SHARE, MOST_MEASURED))
        return Division(samples.without(held_out), held_out)
    if len(samples) == 1:
        return Division(samples)
    starts = range(min(SHARE, len(samples)))
    folds = tuple(samples.only(samples.numbers[start::SHARE]) for start in starts)
    return Division(samples, folds=folds if is_cheap else folds[1:2])


def _distinct(samples: Samples) -> Samples:
    """A recording often runs one input many times, and its copy would be no fair test."""
    first: dict[bytes, int] = {}
    for number, feeds in zip(samples.numbers, samples, strict=True):
        digest = hashlib.blake2b(digest_size=8)
        for values in feeds.values():
            digest.update(values.tobytes())
        first.setdefault(digest.digest(), number)
    return samples.only(list(first.values()))
