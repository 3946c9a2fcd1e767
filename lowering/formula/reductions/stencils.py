"""Stencils with holes, such as a five-point Laplacian: the missing taps have weight zero."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.formula.core.linear import linear
from lowering.formula.core.ranges import bounds
from lowering.formula.reductions.rerolling import Pattern

_MOST_TAPS_PER_TERM = 4


def completed(patterns: Sequence[Pattern]) -> Pattern | None:
    """Single loads from one array, as a whole rectangle of taps."""
    template = patterns[0].template
    load = template.args[0]
    if load.op != "load" or len(patterns[0].columns) != 1 or any(p.size != 1 for p in patterns):
        return None
    offsets = np.array([pattern.columns[0][0] for pattern in patterns])
    pitches = [abs(k) for atom, k in linear(load.args[0])[1].items() if atom.op != "hole"]
    options = [_digits(offsets, pitch) for pitch in pitches]
    rows, columns, pitch, unit = min(options, key=_area, default=(offsets, offsets, 0, 0))
    shape = (rows.max() + 1, columns.max() + 1)
    if (
        not pitch
        or len(set(offsets)) < len(offsets)
        or np.prod(shape) > _MOST_TAPS_PER_TERM * len(offsets)
    ):
        return None
    all_rows, all_columns = (axis.ravel() for axis in np.indices(shape))
    weights = np.zeros(shape, np.float32)
    weights[rows, columns] = [pattern.weights[0] for pattern in patterns]
    limits = {}
    has_gap = not (weights.any(axis=0).all() and weights.any(axis=1).all())
    if has_gap and any(pattern.limits for pattern in patterns):
        return None  # no tap says where that row or column may be read
    for form in dict.fromkeys(form for pattern in patterns for form in pattern.limits):
        always = -bounds(form)[0]
        known = np.array([pattern.limits.get(form, [always])[0] for pattern in patterns])
        for digits, everywhere in ((rows, all_rows), (columns, all_columns)):
            by_digit = np.full(digits.max() + 1, always)
            by_digit[digits] = known
            if (by_digit[digits] == known).all():
                limits[form] = by_digit[everywhere]
        if form not in limits:
            return None
    corner = offsets[0] - rows[0] * pitch - columns[0] * unit
    return Pattern(
        template, [corner + all_rows * pitch + all_columns * unit], limits, weights.ravel()
    )


def _digits(offsets: np.ndarray, pitch: int) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The row and the column of each offset, from 0, and the step of each."""
    centred = offsets - np.sort(offsets)[len(offsets) // 2]
    rows = np.rint(centred / pitch).astype(int)
    rest = centred - rows * pitch
    unit = int(np.gcd.reduce(rest)) or 1
    return rows - rows.min(), (rest - rest.min()) // unit, pitch, unit


def _area(digits: tuple[np.ndarray, np.ndarray, int, int]) -> int:
    return int((digits[0].max() + 1) * (digits[1].max() + 1))
