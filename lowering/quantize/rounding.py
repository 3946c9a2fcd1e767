"""Rounds a layer's weights so that their errors cancel on the calibration data.

Columns are rounded one after another, and each first takes up what those before it got wrong, as
far as its input resembles theirs. With two inputs that are always equal:

    weights 0.4 0.4   ->   nearest: 0 0, which loses 0.8   ->   here: 0 1, which gains 0.2

This is GPTQ (Frantar et al., 2022), in a form that needs one Cholesky factor L of the inputs'
second moments and no inverse: the noise is |E L|², so from the last column to the first, each can
cancel its own term.
"""

from __future__ import annotations

import numpy as np

from lowering.quantize.grid import WEIGHT_LIMIT
from lowering.quantize.observing.moments import Moments

LIMITS = {"int8": (-WEIGHT_LIMIT, WEIGHT_LIMIT), "int4": (-8, 7)}
# Added to the diagonal, as a share of its median, so that no weight moves far for a small gain.
DAMPING = 0.01
# With few rows, inputs resemble each other by chance. This much of that is discounted.
DOUBT = 0.15
RUN = 64
# The ends that a block's scale is tried with, in steps. int4 has 7 above zero and 8 below.
INT4_STRETCHES = (0.0, 0.4, 0.8, 1.3)
ROWS_AT_ONCE = 256


def round_weights(
    weights: np.ndarray, scales: np.ndarray, limits: tuple[int, int], moments: Moments | None
) -> np.ndarray:
    """int8 codes for `weights` [N, K]. `scales` is [N, G], for G equal runs of each row."""
    rows, width = weights.shape
    if moments is None or not moments.rows:
        steps = weights.reshape(rows, scales.shape[1], -1) / scales[..., None]
        return np.clip(np.rint(steps), *limits).astype(np.int8).reshape(rows, width)
    codes = np.empty((width, rows), np.int8)
    by_run = np.ascontiguousarray(scales.T, np.float32)
    for piece, block in zip(moments.pieces, moments.blocks(), strict=True):
        # The loudest inputs are rounded first, while most others can still make up for them.
        order = np.argsort(block.diagonal(), kind="stable")
        columns = order + piece.start
        feedback = _feedback(block[np.ix_(order, order)], moments.rows)
        runs = columns // (width // scales.shape[1])
        codes[columns] = _in_turn(weights.T[columns], by_run, runs, limits, feedback)
    return np.ascontiguousarray(codes.T)


def _feedback(moments: np.ndarray, rows: int) -> np.ndarray:
    """[k, j] is how much of the error of column j the column k < j takes up."""
    diagonal = moments.diagonal().copy()
    floor = DAMPING * (np.median(diagonal[diagonal > 0]) if diagonal.any() else 1.0)
    # The share of the squared correlations that chance alone would give (Ledoit and Wolf, 2004).
    inverse, count = 1 / (diagonal + floor), len(moments)
    found = inverse @ np.square(moments) @ inverse - np.square(diagonal * inverse).sum()
    chance = min(count * (count - 1) / rows / max(found, 1e-9), 0.99)
    doubt = max(DOUBT * count / rows, chance / (1 - chance))
    np.fill_diagonal(moments, diagonal * (1.001 + doubt) + floor)
    try:
        factor = np.linalg.cholesky(moments)
    except np.linalg.LinAlgError:  # float32 has lost the damping
        return np.zeros_like(moments)
    return (factor / factor.diagonal()).T


def _in_turn(
    columns: np.ndarray,
    scales: np.ndarray,
    runs: np.ndarray,
    limits: tuple[int, int],
    feedback: np.ndarray,
) -> np.ndarray:
    """Each of `columns` is replaced by its error, once it is rounded."""
    errors = np.ascontiguousarray(columns, np.float32)
    codes = np.empty(errors.shape, np.int8)
    for stop in range(len(errors), 0, -RUN):
        start = max(stop - RUN, 0)
        wanted = errors[start:stop] + feedback[start:stop, stop:] @ errors[stop:]
        for k in reversed(range(start, stop)):
            steps = wanted[k - start] + feedback[k, k + 1 : stop] @ errors[k + 1 : stop]
            steps = np.rint(steps / scales[runs[k]]).clip(*limits)
            codes[k] = steps
            errors[k] -= steps * scales[runs[k]]
    return codes


def int4_scales(weights: np.ndarray, runs: int, moments: Moments | None) -> np.ndarray:
    """[N, runs]: for each run of a row, the scale that errs least on the inputs that are loud."""
    loudness = np.ones(weights.shape[1], np.float32)
    if moments is not None and moments.rows:
        loudness = moments.variances()
        loudness = loudness + np.median(loudness)
    found = []
    for start in range(0, len(weights), ROWS_AT_ONCE):
        some = weights[start : start + ROWS_AT_ONCE].astype(np.float32)
        some = some.reshape(len(some), runs, -1)
        lows, highs = -some.min(-1), some.max(-1)
        tried = np.stack([np.maximum(lows / (8 + k), highs / (7 + k)) for k in INT4_STRETCHES])
        tried[tried <= 0] = tried.max() or 1.0
        losses = []
        for scales in tried:
            steps = some / scales[..., None]
            steps -= np.rint(steps).clip(-8, 7)
            losses.append(np.vecdot(steps * steps, loudness.reshape(runs, -1)) * scales**2)
        found.append(np.take_along_axis(tried, np.argmin(losses, 0)[None], 0)[0])
    return np.concatenate(found)
