"""Resolves loads from workgroup memory that a reduction tree, a scan or a sort has written."""

from __future__ import annotations

from contextlib import suppress

from lowering.formula.core.ranges import Facts
from lowering.formula.core.terms import Term
from lowering.lift.lazy_loads import Resolver
from lowering.lift.memory.versions import Reader, Store
from lowering.lift.reduction_trees.levels import NoTree
from lowering.lift.reduction_trees.scalars import register_tree_value, tree_value
from lowering.lift.reduction_trees.sorting_networks import sorted_value
from lowering.lift.reduction_trees.tuples import tuple_tree_value


class TreeResolver(Resolver):
    def shortcut(self, store: Store, reader: Reader) -> Term | None:
        if store.memory.space != "workgroup" or not store.write.value.is_lazy:
            return None
        for rule in (tree_value, sorted_value, tuple_tree_value):
            with suppress(NoTree):
                if found := rule(store, reader):
                    return found
        return None

    def resolve_tree(self, term: Term, facts: Facts) -> Term | None:
        with suppress(NoTree):
            found = register_tree_value(term, self, facts)
            return found and self(found, facts)
        return None
