"""Random index terms, each built together with its values in plain Python integers."""

import random
from typing import NamedTuple

import numpy as np

from lowering.formula.core import index, logic, scalar
from lowering.formula.core.evaluate import Evaluator, grid
from lowering.formula.core.linear import combine
from lowering.formula.core.terms import Term, integer, variable


class Known(NamedTuple):
    """A term, and what it should be at every point."""

    term: Term
    values: np.ndarray


def low_bits(values, width, signed):
    kept = values % 2**width
    return np.where(signed & (kept >= 2 ** (width - 1)), kept - 2**width, kept)


class Draw:
    """Terms over three small variables. Values are unbounded: their arrays hold Python objects."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.shape = [self.random.choice([2, 3, 4, 5, 8, 12]) for _ in range(3)]
        self.axes = [variable(size) for size in self.shape]
        points = np.indices(self.shape).astype(object)
        self.variables = [Known(*pair) for pair in zip(self.axes, points, strict=True)]
        self.given = grid(self.axes)

    def values_of(self, term):
        return np.broadcast_to(Evaluator(self.given)(term), self.shape)

    def check(self, term, expected, where=True):
        agrees = (self.values_of(term) == expected) | ~np.asarray(where)
        assert agrees.all(), f"differs at {np.argwhere(~agrees)[0]} of {self.shape}"

    def constant(self, value):
        return Known(integer(value), np.full(self.shape, value, object))

    def divisor(self):
        return self.random.choice([2, 3, 4, 6, 8, 16, *self.shape])

    def affine(self, parts=None):
        """Its factors are often the variables' extents, as the strides in an address are."""
        parts = parts or self.random.sample(self.variables, self.random.randint(1, 3))
        choices = [1, 1, 1, -1, 2, -3, 4, 8, *self.shape, self.shape[1] * self.shape[2]]
        offset = self.random.choice([0, 0, self.random.randint(-20, 20)])
        weighted = [(part, self.random.choice(choices)) for part in parts]
        return Known(
            combine(offset, [(part.term, k) for part, k in weighted]),
            offset + sum(part.values * k for part, k in weighted),
        )

    def integer(self, depth=2):
        if depth == 0:
            return self.affine()
        a, b, n = self.integer(depth - 1), self.integer(depth - 1), self.divisor()
        match self.random.choice(["div", "div", "mod", "mod", "sum", "sum", "min", "max", "if"]):
            case "div":
                return Known(index.floor_divide(a.term, n), a.values // n)
            case "mod":
                return Known(index.modulo(a.term, n), a.values % n)
            case "sum":
                return self.affine([a, b])
            case "min":
                return Known(index.extreme("min", a.term, b.term), np.minimum(a.values, b.values))
            case "max":
                return Known(index.extreme("max", a.term, b.term), np.maximum(a.values, b.values))
        test = self.comparison(depth - 1)
        chosen = scalar.select(test.term, a.term, b.term)
        return Known(chosen, np.where(test.values, a.values, b.values))

    def comparison(self, depth=1):
        """With a value that the term takes, so that it is seldom true or false everywhere."""
        a = self.integer(self.random.randint(0, depth))
        edge = self.random.choice(a.values.ravel())
        match self.random.choice(["<", "<", ">", ">", "=="]):
            case "<":
                return Known(logic.less(a.term, integer(edge)), a.values < edge)
            case ">":
                return Known(logic.less(integer(edge), a.term), a.values > edge)
        return Known(logic.equal(a.term, integer(edge)), a.values == edge)

    def condition(self, depth=2):
        if depth == 0:
            return self.comparison()
        a, b = self.condition(depth - 1), self.condition(depth - 1)
        match self.random.choice(["and", "and", "or", "either", "not"]):
            case "and":
                return Known(logic.all_of(a.term, b.term), a.values & b.values)
            case "or":
                return Known(logic.any_of(a.term, b.term), a.values | b.values)
            case "either":
                return Known(logic.either(a.term, b.term), a.values | b.values)
        return Known(logic.negate(a.term), ~a.values)

    def premise(self):
        """A conjunction that holds somewhere."""
        while True:
            a, b = self.comparison(), self.comparison()
            if (a.values & b.values).any():
                return Known(logic.all_of(a.term, b.term), a.values & b.values)


def for_seeds(count):
    """Runs a test on one `Draw` for each seed, and names the seed that fails."""

    def decorate(test):
        def run():
            for seed in range(count):
                try:
                    test(Draw(seed))
                except Exception as error:
                    error.add_note(f"with Draw({seed})")
                    raise

        return run

    return decorate
