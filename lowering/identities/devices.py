"""Why each rewrite of several ops for a device keeps the kernel's values."""

from __future__ import annotations

from collections.abc import Mapping

from lowering.identities.kinds import EXACT, TO_ROUNDING, Justification, Provided

REWRITES: Mapping[str, Justification] = {
    # Composites
    "join_norm": TO_ROUNDING,
    "absorb_gain_or_bias": EXACT,
    # The range of f16
    "centre_before_squaring": TO_ROUNDING,
    "scale_before_squaring": TO_ROUNDING,
    "divide_before_scaling": Provided("_is_size_of"),
    "average_before_scaling": TO_ROUNDING,
    "scale_before_multiplying": TO_ROUNDING,
    "split_large_factor": TO_ROUNDING,
    "narrow_the_mask": Provided("_narrowed"),  # and logits within the range of f16
    "tabulate_angles": TO_ROUNDING,
    # Forms for an Ethos-U
    "fold_pixels": EXACT,
    "fold_margins": EXACT,
    "convolve_pixels": EXACT,
    "widen_rows": EXACT,
    "pick_by_convolving": EXACT,
    "fold_normalization": TO_ROUNDING,
    "sum_by_convolving": TO_ROUNDING,
    "reduce_along_width": TO_ROUNDING,
}
