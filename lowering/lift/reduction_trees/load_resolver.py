"""Resolves loads from workgroup memory that a reduction tree, a scan or a sort has written."""

from __future__ import annotations

from lowering.formula.core.ranges import Facts
from lowering.formula.core.terms import Term
from lowering.lift.lazy_loads import Resolver
from lowering.lift.memory.versions import Reader, Store
from lowering.lift.reduction_trees.scalars import register_tree_value, tree_value
from lowering.lift.reduction_trees.sorting_networks import sorted_value
from lowering.lift.reduction_trees.tuples import tuple_tree_value


class TreeResolver(Resolver):
    def shortcut(self, store: Store, reader: Reader) -> Term | None:
        if store.memory.space != "workgroup" or not store.write.value.is_lazy:
            return None
        return (
            tree_value(store, reader)
            or sorted_value(store, reader)
            or tuple_tree_value(store, reader)
        )

    def resolve_tree(self, term: Term, facts: Facts) -> Term | None:
        found = register_tree_value(term, self, facts)
        return found and self(found, facts)
