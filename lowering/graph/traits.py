"""The properties that an entry of the table of operations can have.

Stages ask for these, through `kinds`, and keep no lists of operations of their own.
"""

from enum import Flag, auto


class Trait(Flag):
    NONE = 0

    # What it computes.
    ELEMENTWISE = auto()  # each element by itself, so it commutes with a transpose
    ONE_SHAPE = auto()  # element-wise, but the runtime does not broadcast all its operands
    COMPARISON = auto()
    CLAMP = auto()  # to the interval that `CLAMPS` has for it
    CONVERSION = auto()  # to another type
    REDUCTION = auto()  # along the axes in operand 1
    POSITION = auto()  # of an extreme, along the axis in operand 1
    SOFTMAX = auto()  # or its logarithm, along the last axis
    PRODUCT = auto()  # sums of products of two operands
    WEIGHTED = auto()  # operand 1 is weights, and there may be a bias
    IMAGE = auto()  # works on [batch, height, width, channels]
    POOL = auto()
    VIEW = auto()  # the same elements, in another shape or order
    PICKS = auto()  # compares or selects, and each result is an element of an operand
    REPEATS = auto()  # the result is larger than the data in it
    BLOCKWISE = auto()  # can treat a run of elements along its axis as one

    # How it rounds.
    EXACT = auto()  # not at all, like every op that moves, picks or clamps
    SUMS = auto()  # by a share of its terms, like every product
    APPROXIMATE = auto()  # with an absolute error, however small the result
    ROUNDED = auto()  # to the result's own size, unless the data is special
    RISING = auto()  # never decreases as its operand increases
    JUMPS = auto()  # the operand's last bit can change the result by a whole step

    # How the runtime runs it.
    IN_PLACE = auto()  # may write over an operand
    SHARES_SCALE = auto()  # quantized, it keeps its operand's scale, like ops that move or pick
    RESCALES = auto()  # quantized, its result may have any scale
    FLOAT_ONLY = auto()  # it moves data, but is not to be given quantized tensors
