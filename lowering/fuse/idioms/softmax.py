"""A softmax that is spelled out as a maximum, powers, their sum and a division.

`powers.py` reads the sum. The rules here find what is divided by it, which may be the powers or a
product with them, and move a guard against an empty row from the sum to the maximum:

    (exp(x - m) @ v) / max(sum(exp(x - m)), 1e-9)   becomes   select(m >= seed, softmax(x) @ v, 0)
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from lowering.fuse.idioms.picks import Picks, picks_of
from lowering.fuse.idioms.powers import (
    Powers,
    is_decided,
    is_nonzero,
    shifted_by_row,
    sum_of_powers,
    sum_with_sink,
    unscaled,
)
from lowering.fuse.idioms.softmax_ops import softmax_of
from lowering.fuse.masking import is_masked_later, masked
from lowering.fuse.queries import (
    count_readers,
    float_source,
    is_plain_float,
    scalar,
    split_constant,
    threshold_of,
)
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import COMPARISONS, VIEWS
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.rewriting.jumps import BLURS, is_jump
from lowering.graph.rewriting.runs import (
    Runs,
    composed,
    reduced_runs,
    repeated_runs,
    runs_along,
)

# How many ops may lie between the powers and their division.
FARTHEST = 5
# A sum of at least 1 swallows an epsilon up to this.
ONE_ROUNDING = 2.0**-24
LINEAR = ("MUL", "SELECT_V2", "SUM", "BATCH_MATMUL", "FULLY_CONNECTED")
MOVING = ("TRANSPOSE", "BROADCAST_TO")

Repeats = tuple[tuple[int, bool], ...] | None
Terms = Counter[tuple[Tensor, Repeats]]
"""How often each term is in a sum. A term is a tensor and the runs along which it repeats."""


class Divisor(NamedTuple):
    """A sum of powers as the kernel divides by it. With `is_guarded`, an empty row gives zeros."""

    powers: Powers
    is_guarded: bool = False
    factor: Tensor | None = None


@rule("DIV", "MUL")
def join_softmax(graph: Editor, op: Op) -> Tensor | None:
    """exp(x) / sum(exp(x)) == softmax(x), also where the powers are first multiplied by V."""
    for x, other in [op.operands] if op.kind == "DIV" else [op.operands, op.operands[::-1]]:
        if not is_plain_float(op) or x.size != op.output.size:
            continue
        found = _divisor(graph, other, is_inverse=op.kind == "MUL")
        if not found or not _serves_only_quotients(graph, found.powers):
            continue
        if is_tested_for_nan(graph, op.output):
            return None
        powers, rows = found.powers, repeated_runs(other.shape, op.output.shape)
        is_masked = x.size == powers.logits.size and is_masked_later(graph, op.output, powers.mask)
        result = _divided(graph, x, rows, powers, is_masked)
        if not result:
            continue
        result = graph.reshape(result, op.output.shape)
        if factor := found.factor:
            factor = graph.reshape(factor, other.shape if factor.size > 1 else ())
            result = graph.op("MUL", result, factor)
        test = is_nonzero(graph, powers, other.shape) if found.is_guarded else None
        if test and not _is_zero_if_empty(graph, result, test):
            return graph.op("SELECT_V2", test, result, 0.0)
        return result
    return None


@rule("SUB", "ADD")
def join_log_softmax(graph: Editor, op: Op) -> Tensor | None:
    """x - log(sum(exp(x))) == log_softmax(x), however the terms are grouped."""
    if "LOG" not in graph.kinds or not is_plain_float(op):
        return None
    terms = _addends(graph, op.output)
    for key, weight in terms.items():
        log = graph.made_by(key[0], "LOG") if weight == -1 else None
        powers = sum_of_powers(graph, log.operands[0]) if log else None
        if not powers:
            continue
        exponent = _addends(graph, powers.power.operands[0])
        exponent[key[0], tuple(powers.rows)] -= 1
        if exponent == terms:
            picks: Picks | None = Picks([], powers.mask)
        else:
            picks = _picks_of_terms(graph, terms, key[1], exponent, powers)
        chain = (key[0], powers.total.output, powers.power.output)
        is_private = all(count_readers(graph, tensor) == 1 for tensor in chain)
        if picks and is_private and is_masked_later(graph, op.output, picks.mask):
            shares = picks.of(graph, softmax_of(graph, "LOG_SOFTMAX", powers))
            return graph.reshape(shares, op.output.shape)
    return None


def _picks_of_terms(
    graph: Editor, terms: Terms, rows: Repeats, exponent: Terms, powers: Powers
) -> Picks | None:
    """The two sums may differ only in their scores. Each other term is one number for a row."""
    shifts = {(t, rows): n for (t, runs), n in exponent.items() if runs == tuple(powers.rows)}
    mine = [(*key, n) for key, n in terms.items() if key not in shifts]
    theirs = [(*key, n) for key, n in exponent.items() if key[1] != tuple(powers.rows)]
    if not shifts.items() <= terms.items() or any(
        [each[1:] for each in side] != [(None, 1)] for side in (mine, theirs)
    ):
        return None
    x, scores = mine[0][0], theirs[0][0]
    return picks_of(graph, x, list(rows or [(x.size, False)]), scores, powers)


@rule(*COMPARISONS)
def compare_the_peak(graph: Editor, op: Op) -> Tensor | None:
    """sum(exp(x - max(seed, max(x)))) > 0 == max(x) >= seed, once only tests need the sum."""
    test = threshold_of(graph, op.output)
    powers = sum_of_powers(graph, test.x) if test else None
    if not test or not powers or not is_decided(powers, test.limit):
        return None
    if_empty, otherwise = test.at(0), test.at(1)
    if if_empty == otherwise or count_readers(graph, powers.total.output, COMPARISONS):
        return None
    nonzero = is_nonzero(graph, powers, op.output.shape)
    return nonzero if otherwise else graph.op("LOGICAL_NOT", nonzero)


def is_tested_for_nan(graph: Editor, tensor: Tensor) -> bool:
    """Far below the seed of their maximum, the pieces give 0 / 0 where the op gives numbers."""
    reached = graph.readers(tensor) if graph.feeds_a_jump(tensor) else []
    for op in reached:  # grows as the search goes on
        reads_bits = op.kind == "BITCAST" and op.output.dtype in ("int32", "uint32")
        if reads_bits or (op.kind in ("EQUAL", "NOT_EQUAL") and len(set(op.operands)) == 1):
            return True
        if op.kind not in BLURS and not is_jump(op):
            reached.extend(set(graph.readers(op.output)).difference(reached))
    return False


def _divisor(graph: Editor, tensor: Tensor, is_inverse: bool) -> Divisor | None:
    """Looks through `a / z`, `max(z, eps)`, `z + eps` and `select(z > 0, z, 1)` for a sum z."""
    op = float_source(graph, tensor, "DIV", "MAXIMUM", "ADD", "SELECT_V2")
    if not op:
        powers = None if is_inverse else sum_of_powers(graph, tensor)
        return Divisor(powers) if powers else None
    if not is_inverse and (powers := sum_with_sink(graph, tensor)):
        return Divisor(powers)
    if op.kind == "DIV":
        a, z = op.operands
        found = _divisor(graph, z, False) if is_inverse and z.size == tensor.size else None
        if not found or a.size not in (1, z.size):
            return None
        return found if scalar(a) == 1 else found._replace(factor=a)
    if choice := masked(graph, tensor):
        test, holds = threshold_of(graph, choice.mask.condition), choice.mask.holds
        if not test or (test.at(0), test.at(1)) != (not holds, holds):
            return None
        found, limit = _divisor(graph, choice.kept, is_inverse), test.limit
        if not found or graph.before_reshapes(test.x) is not found.powers.whole:
            return None
    else:
        split = split_constant(op) if op.kind != "SELECT_V2" and not is_inverse else None
        if not split or split[1].size != 1:
            return None
        if not (powers := sum_of_powers(graph, split[0]) or sum_with_sink(graph, split[0])):
            return None
        found, limit = Divisor(powers), split[1].item()
        if op.kind == "ADD" and limit > ONE_ROUNDING:
            return None
    return found._replace(is_guarded=True) if is_decided(found.powers, limit) else None


def _is_zero_if_empty(graph: Editor, result: Tensor, test: Tensor) -> bool:
    """Is `result` shares times values, all of which are zeroed unless `test` is true?"""
    product, anywhere = (
        float_source(graph, result, "BATCH_MATMUL"),
        graph.before_reshapes(test, MOVING),
    )
    anywhere_op = graph.made_by(anywhere, "REDUCE_ANY")
    if not product or not anywhere_op or anywhere.size > 1:
        return False
    condition = graph.before_reshapes(anywhere_op.operands[0])
    sides = [graph.before_reshapes(side, MOVING) for side in product.operands]
    zeroed = [choice for side in sides if (choice := masked(graph, side)) and choice.fill == 0]
    return any(graph.made_by(side, "SOFTMAX") for side in sides) and any(
        each.mask.holds and graph.before_reshapes(each.mask.condition) is condition
        for each in zeroed
    )


def _serves_only_quotients(graph: Editor, powers: Powers) -> bool:
    """Otherwise the powers or their sum would be computed beside the SOFTMAX."""
    total, terms = powers.total.output, graph.before_reshapes(powers.total.operands[0])
    quotients, reached = 0, [total]
    for tensor in reached:  # grows by the guards and inverses of the sum
        if graph.is_output(tensor):
            return False
        for op in graph.readers(tensor):
            dividend = op.kind == "DIV" and float_source(graph, op.operands[0], *LINEAR, "EXP")
            if op.kind == "MUL" or dividend:
                quotients += 1
            elif op.kind in COMPARISONS and powers.peak:
                continue
            elif op.kind not in ("RESHAPE", "DIV", "MAXIMUM", "ADD", "SELECT_V2"):
                return False
            elif op.output not in reached:
                reached.append(op.output)
    uses = (count_readers(graph, t, COMPARISONS) - 1 for t in {terms, powers.power.output})
    return sum(uses) <= quotients


def _divided(
    graph: Editor, x: Tensor, rows: Runs, powers: Powers, is_masked: bool, depth: int = FARTHEST
) -> Tensor | None:
    """x with its `rows` divided by the sum, if x is the powers or is linear in them.

    With `is_masked`, the elements of x that the sum leaves out do not matter.
    """
    source = graph.before_reshapes(x)
    if source is powers.power.output:
        fits = rows == powers.rows and (is_masked or not powers.mask)
        return graph.reshape(softmax_of(graph, "SOFTMAX", powers), x.shape) if fits else None
    if power := float_source(graph, x, "EXP"):
        picks = _picks_of_powers(graph, power, rows, powers)
        if not picks or not is_masked_later(graph, power.output, picks.mask):
            return None
        return graph.reshape(picks.of(graph, softmax_of(graph, "SOFTMAX", powers)), x.shape)
    op = float_source(graph, x, *LINEAR)
    if not op or not depth:
        return None
    if choice := masked(graph, x):
        if choice.fill != 0:
            return None
        if powers.mask and x.size == powers.logits.size:
            is_masked = is_masked or choice.mask.implies(graph, powers.mask)
        kept = _divided(graph, choice.kept, rows, powers, is_masked, depth - 1)
        if kept and source is graph.before_reshapes(powers.total.operands[0]):
            return graph.reshape(kept, x.shape)  # a softmax is zero outside its mask
        return kept and graph.reshape(choice.mask.apply(graph, kept, 0.0), x.shape)
    for side, factor in enumerate(op.operands[:2]) if count_readers(graph, source) == 1 else ():
        own = _rows_of_factor(op, side, rows)
        stays_masked = is_masked and op.kind == "MUL"
        if own and (divided := _divided(graph, factor, own, powers, stays_masked, depth - 1)):
            inputs = [t and _skipping_alike(graph, t, factor, divided) for t in op.inputs]
            inputs[side] = divided
            return graph.reshape(graph.remake(op, inputs), x.shape)
    return None


def _picks_of_powers(graph: Editor, power: Op, rows: Runs, powers: Powers) -> Picks | None:
    """How `power` picks from the summed powers, if it shifts and scales its scores as they do."""
    (x, *mine), (scores, *theirs) = (
        _exponent_parts(graph, op.operands[0], own)
        for op, own in ((power, rows), (powers.power, powers.rows))
    )
    return picks_of(graph, x, rows, scores, powers) if mine == theirs else None


def _exponent_parts(
    graph: Editor, exponent: Tensor, rows: Runs
) -> tuple[Tensor, float, Tensor | None, float]:
    """x, s, m and r, where `exponent` is (x * s - m) * r."""
    x, shift, rate = shifted_by_row(graph, exponent, rows) or (exponent, None, 1.0)
    return *unscaled(graph, x), shift and graph.before_reshapes(shift), rate


def _skipping_alike(graph: Editor, values: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
    """Values that are left out where their weight is zero can test its share instead."""
    path = graph.private_path(values, (*VIEWS, "SELECT_V2"))
    test = threshold_of(graph, path[-1].output) if path else None
    if (
        not test
        or test.limit
        or graph.before_reshapes(test.x) is not graph.before_reshapes(weights)
    ):
        return values
    operands = [graph.reshape(shares, t.shape) if t is test.x else t for t in path[-1].operands]
    return graph.replay(path[:-1], graph.remake(path[-1], operands))


def _rows_of_factor(op: Op, side: int, rows: Runs) -> Runs | None:
    """The rows of one operand, if dividing each of them divides one of the result's `rows`."""
    factor, shape = op.operands[side], op.output.shape
    match op.kind:
        case "MUL" if factor.size == op.output.size:
            return rows
        case "SUM" if not side:
            return composed(reduced_runs(op), rows)
        case "FULLY_CONNECTED" if not side and rows == runs_along(shape, [-1]):
            has_bias = any(bias.data is None or bias.data.any() for bias in op.operands[2:])
            inner = op.operands[1].shape[-1]
            return None if has_bias else runs_along((factor.size // inner, inner), [-1])
        case "BATCH_MATMUL" if rows == runs_along(shape, [-2 if side else -1]):
            is_last_summed = op.options["adj_y"] if side else not op.options["adj_x"]
            return runs_along(factor.shape, [-1 if is_last_summed else -2])
    return None


def _addends(graph: Editor, tensor: Tensor, runs: Repeats = None, depth: int = 3) -> Terms:
    op = float_source(graph, tensor, "ADD", "SUB") if depth else None
    if not op or (runs and any(term.size < tensor.size for term in op.operands)):
        return Counter({(graph.before_reshapes(tensor), runs): 1})
    terms = Terms()
    for term, sign in zip(op.operands, (1, 1 if op.kind == "ADD" else -1), strict=True):
        own = tuple(repeated_runs(term.shape, op.output.shape)) if term.size < tensor.size else runs
        terms.update({key: sign * n for key, n in _addends(graph, term, own, depth - 1).items()})
    return terms


RULES = (join_softmax, join_log_softmax, compare_the_peak)
