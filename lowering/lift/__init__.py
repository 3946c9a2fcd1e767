"""Lifting: runs a kernel on symbols, and derives a formula for each buffer that it writes."""

from lowering.formula.formulas import Formulas
from lowering.lift.dispatch import smallest_dispatch
from lowering.lift.lifting import lift
from lowering.lift.machine.places import MissingSize

__all__ = ["Formulas", "MissingSize", "lift", "smallest_dispatch"]
