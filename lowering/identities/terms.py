"""Why each rewrite on formulas keeps the kernel's values, by the name of its function.

A test finds every function of `formula`, `lift` and `classify` that looks into a float term and
builds another, and fails unless it is listed here. Where the kernel's own result is NaN, any
value is allowed: `x * 0` may become 0, but a select may not become a product with zero.
"""

from __future__ import annotations

from collections.abc import Mapping

from lowering.identities.kinds import EXACT, TO_ROUNDING, Justification, Provided

REWRITES: Mapping[str, Justification] = {
    # Scalars and conversions
    "apply": Provided("is_whole"),
    "_power": Provided("is_whole"),
    "join": EXACT,
    "_construct": EXACT,
    "_select_as_extreme": EXACT,  # WGSL's own `max` may give either operand for a NaN
    "reinterpret": Provided("is_half"),
    "_as_test_for_nan": EXACT,
    "arithmetic": EXACT,
    "_changed": EXACT,
    "_negated": EXACT,
    "_exact_log2": TO_ROUNDING,
    "to_float": Provided("within"),
    # Products
    "with_factors": Provided("is_moderate"),
    "_scaled_part": Provided("is_moderate"),
    "with_addends": Provided("is_moderate"),
    "_with_ordered_factors": EXACT,
    "_taps_and_body": Provided("is_moderate"),
    # Packed weights
    "_form_of_operation": TO_ROUNDING,
    "_in_floats": Provided("within"),
    "_with_bare_scale": Provided("is_moderate"),
    "_struck_out": Provided("is_moderate"),
    "_without_gains": Provided("is_moderate"),
    "multiplied_out": TO_ROUNDING,  # and a skipped term becomes a zero: see `_reads_every_column`
    "_product_pieces": Provided("is_moderate"),
    # Sums
    "change_of": TO_ROUNDING,
    "_solve_compensation": TO_ROUNDING,
    "regroup": Provided("repeated_differences"),
    "_split_product": Provided("may_separate", "is_finite"),
    "is_nonzero": EXACT,
    "_counted": Provided("is_finite"),
    "_mixed": TO_ROUNDING,  # but a tap that is not finite reaches every band of its own tile
    "_pooled": TO_ROUNDING,
    "_unclamped": Provided("interval_of"),
    "_scaled_once": TO_ROUNDING,
    "_rejoined": TO_ROUNDING,
    "_taken_apart": Provided("_is_prescaled", "_is_safe"),
    "_two_sides": Provided("stays_finite"),
    "_zeroed": Provided("_is_safe", "read_where"),
    "scaled_pool": Provided("is_stepped"),
    "_times": TO_ROUNDING,
    "lower_reduction": EXACT,
    "_filtered": Provided("_telling_images"),
    "_averaged": TO_ROUNDING,
    # Maxima and their indices
    "without_seed": Provided("is_above_sentinels"),
    "_seeded": EXACT,
    "solve_winner_of_many": EXACT,
    "_implied_leader": EXACT,
    "_seed_and_rival": EXACT,
    "_restates": EXACT,
    "after": Provided("is_above_sentinels", "is_never_empty"),
    "winner": EXACT,
    "_at_least": EXACT,
    "maximum": EXACT,
    "_as_maximum": EXACT,
    "_duels": EXACT,
    "_find_behind": Provided("are_equal"),
    "second_pass": Provided("are_equal"),
    "_tested_against_peak": EXACT,
    "closed": Provided("are_equal", "_is_below_all"),
    "lower_argmax": Provided("may_be_mask"),
    # Softmax and moments
    "is_nonzero_mass": Provided("may_be_mask"),
    "rescaled_inside": TO_ROUNDING,
    "_underflow": Provided("is_above_sentinels"),
    "_with_cancelled_exponents": TO_ROUNDING,
    "_with_contexts": EXACT,
    "_weighted_mean": Provided("is_proved"),
    "_relative_sum": Provided("is_proved"),
    "_at_the_top": EXACT,
    "solve_moments": Provided("is_proved"),
    "_merged": Provided("is_proved", "_is_zero_when_empty"),
    "_is_zero_when_empty": EXACT,
}
