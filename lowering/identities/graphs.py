"""Why each rewrite on graphs keeps the kernel's values, by the name of its function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from grammar.diagnostics import CompilerBug
from lowering.identities.kinds import EXACT, TO_ROUNDING, Justification, Provided

Rewrites = TypeVar("Rewrites", bound=Mapping[str, Callable[..., Any]])

_OPTIMIZER: Mapping[str, Justification] = {
    # Shapes, slices and padding
    "merge_reshapes": EXACT,
    "reshape_instead_of_transpose": EXACT,
    "drop_idle_resizing": EXACT,
    "reshape_the_operands": EXACT,
    "reshape_before_transposing": EXACT,
    "broadcast_implicitly": EXACT,
    "merge_broadcasts": Provided("is_upsampling"),
    "shrink_repeated_constant": EXACT,
    "slice_without_strides": EXACT,
    "merge_slices": EXACT,
    "slice_the_parts": EXACT,
    "slice_inside_padding": EXACT,
    "slice_before_flattening": EXACT,
    "slice_before_computing": EXACT,
    "merge_parts": EXACT,
    "concatenate_whole_rows": EXACT,
    "merge_pads": EXACT,
    "select_by_padding": EXACT,
    "concatenate_padded_terms": EXACT,
    "join_into_split": EXACT,
    "crop_after_computing": EXACT,
    "crop_implicitly": EXACT,
    "pad_implicitly": Provided("_neutral_pad"),
    "pad_with_zeros": Provided("is_within"),
    "compute_before_shifting": EXACT,
    # Conversions, clamps and masks
    "drop_idle_conversion": EXACT,
    "drop_bitcast_round_trip": EXACT,
    "pack_halves_at_once": EXACT,
    "cast_before_slicing": EXACT,
    "drop_cast_round_trip": Provided("is_finer_than_the_model"),
    "rearrange_while_packed": EXACT,
    "simplify_clamp": Provided("is_within"),
    "drop_infinite_seed": Provided("is_either_spelling_allowed"),
    "clamp_instead_of_subtracting": TO_ROUNDING,
    "pass_nan_on": Provided("_spreads_nan"),
    "fuse_activation": EXACT,
    "decide_comparison": Provided("is_always_less"),
    "drop_idle_select": EXACT,
    "select_the_other_way": EXACT,
    "drop_inner_select": EXACT,
    "drop_mask_after_softmax": Provided("may_be_mask"),
    "add_the_mask": Provided("is_finite", "hides_no_operand", "is_outweighed"),
    # Scales and shifts
    "drop_neutral_operand": EXACT,
    "cancel_negations": EXACT,
    "square_without_abs": EXACT,
    "merge_affine_chain": Provided("is_moderate", "can_regroup", "feeds_a_jump"),
    "fold_into_layer": Provided("bias_can_absorb", "scaled_in_range", "feeds_a_jump"),
    "scale_an_earlier_layer": Provided("is_mild", "bias_can_absorb", "feeds_a_jump"),
    "scale_the_smaller_side": Provided("is_mild", "feeds_a_jump"),
    "fold_from_before": Provided(
        "shift_can_enter", "as_batch_norm", "scaled_in_range", "feeds_a_jump"
    ),
    "fuse_run_time_bias": TO_ROUNDING,
    "reuse_a_product": Provided("keeps_its_range", "feeds_a_jump"),
    "square_the_scaled": Provided("feeds_a_jump"),
    "multiply_by_inverse_root": Provided("avoids_zero", "is_mild", "feeds_a_jump"),
    "divide_by_root": TO_ROUNDING,
    "divide_at_once": Provided("feeds_a_jump"),
    # Products and reductions
    "use_fully_connected": TO_ROUNDING,
    "complete_fully_connected": EXACT,
    "swap_the_factors": TO_ROUNDING,
    "merge_batch_axes": EXACT,
    "stride_instead_of_slicing": TO_ROUNDING,
    "convolve_between_images": TO_ROUNDING,
    "fold_past_a_sum": Provided("bias_can_absorb", "feeds_a_jump"),
    "convolve_patches": TO_ROUNDING,
    "stack_gates": TO_ROUNDING,
    "rotate_whole": EXACT,
    "merge_reductions": Provided("is_mild", "feeds_a_jump"),
    "reduce_without_padding": TO_ROUNDING,
    "negate_after_reducing": EXACT,
    "divide_into_mean": Provided("feeds_a_jump"),
    "divide_before_rounding": TO_ROUNDING,
    "choose_keep_dims": EXACT,
    # Operators in pieces. Where a softmax's pieces give a number at all, it is the op's.
    "join_softmax": Provided(
        "_without_maximum",
        "can_scale_first",
        "is_decided",
        "may_be_mask",
        "is_tested_for_nan",
        "picks_of",
    ),
    "join_log_softmax": Provided(
        "_without_maximum", "can_scale_first", "is_masked_later", "picks_of"
    ),
    "compare_the_peak": Provided("is_decided", "may_be_mask"),
    "scale_the_logits": Provided("can_scale_first"),
    "switch_the_logarithm": TO_ROUNDING,
    "recognise_logistic": TO_ROUNDING,
    "recognise_prelu": EXACT,
    "recognise_activation": Provided("is_activation", "feeds_a_jump"),
}

_LAYOUT: Mapping[str, Justification] = {
    "_carry_view": EXACT,
    "carry_elementwise": EXACT,
    "carry_along_axes": EXACT,
    "border_after_transposing": EXACT,
    "resize_both_sides_at_once": TO_ROUNDING,
    "carry_image": Provided("resizes_exactly"),
    "carry_reduction": TO_ROUNDING,
    "carry_softmax": TO_ROUNDING,
    "carry_fully_connected": TO_ROUNDING,
    "carry_batch_matmul": TO_ROUNDING,
}

_DEFINITIONS: Mapping[str, Justification] = {
    "as_product": EXACT,
    "clamp_by_bounds": EXACT,
    "broadcast_as_tile": EXACT,
    "log_softmax_by_sum": TO_ROUNDING,
    "add_bias_afterwards": TO_ROUNDING,
    "hard_swish_by_clamp": TO_ROUNDING,
}

_DEVICES: Mapping[str, Justification] = {
    "unfuse_activation": EXACT,
    "tanh_gelu_by_logistic": TO_ROUNDING,
    "erf_gelu_by_logistic": TO_ROUNDING,  # off by 7e-8 at most, as is XNNPACK's own GELU
    "softmax_without_beta": TO_ROUNDING,
    "leaky_relu_as_prelu": EXACT,
    "select_without_broadcast": EXACT,
    "matmul_as_fully_connected": TO_ROUNDING,
    "plain_fully_connected": EXACT,
    "fully_connected_as_convolution": TO_ROUNDING,
    "convolve_each_group": TO_ROUNDING,
    "pad_explicitly": EXACT,
    "split_as_slices": EXACT,
    "to_rank": TO_ROUNDING,
    "without_scalars": EXACT,
    "with_equal_ranks": EXACT,
    "multiply_rows": EXACT,
    "pad_whole_rows": EXACT,
    "update_rows": EXACT,
    "spread_integer": EXACT,
    "dequantize_at_rank_4": EXACT,
    "scale_after_widening": EXACT,
    "widen_codes": EXACT,
    "store_as_floats": EXACT,
    "look_up_by_gathering": EXACT,
    "update_by_selecting": EXACT,
    "gather_by_a_vector": EXACT,
    "position_of_extreme": EXACT,
    "pad_by_joining": EXACT,
    "tile_as_broadcast": EXACT,
    "broadcast_choices": EXACT,
    "shift_as_signed": EXACT,
    "widen_weights": TO_ROUNDING,
    "slice_instead_of_striding": TO_ROUNDING,
    "scatter_by_summing": TO_ROUNDING,
    "scan_forwards": TO_ROUNDING,
    "between_conversions": TO_ROUNDING,
    "transpose_in_steps": EXACT,
    "look_up_blocks": EXACT,
    "decompose": EXACT,
}

# These act on tensors that become integers, which are finite, and round to the steps of a grid.
_INTEGERS: Mapping[str, Justification] = {
    "square_root": TO_ROUNDING,
    "select_constant": Provided("is_below_every_grid"),
    "cumulative_sum": TO_ROUNDING,
    "awkward_mean": TO_ROUNDING,
    "rearrange_blocks": EXACT,
    "separate_bias": TO_ROUNDING,
    "two_sided": TO_ROUNDING,
    "square_the_difference": EXACT,
    "divide": Provided("calibrated_range"),
    "power": Provided("calibrated_range"),
    "steady_norm": Provided("calibrated_range"),
    "softplus": TO_ROUNDING,
    "flat_softmax": TO_ROUNDING,
    "compare": EXACT,
    "near_extreme": EXACT,
}

REWRITES = {**_OPTIMIZER, **_LAYOUT, **_DEFINITIONS, **_DEVICES, **_INTEGERS}


def justification(rewrite: Callable[..., Any]) -> Justification:
    name = (rewrite.func if isinstance(rewrite, partial) else rewrite).__name__
    if name not in REWRITES:
        raise CompilerBug(f"`{name}` must be listed in {__name__}, with why it keeps values")
    return REWRITES[name]


def justified(rewrites: Rewrites) -> Rewrites:
    """A table of rewrites, once each is found to be listed."""
    for rewrite in rewrites.values():
        justification(rewrite)
    return rewrites
