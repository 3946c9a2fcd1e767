"""The forcer that knows the networks of a workgroup."""

from __future__ import annotations

from lowering.formula.ranges import Facts
from lowering.formula.terms import Term
from lowering.lift.forcing import Forcer
from lowering.lift.memory.versions import Reader, Store
from lowering.lift.networks.scalars import network_value, register_network_value
from lowering.lift.networks.tuples import tuple_network_value


class NetworkForcer(Forcer):
    def shortcut(self, store: Store, reader: Reader) -> Term | None:
        if store.memory.space != "workgroup" or not store.write.value.is_lazy:
            return None
        return network_value(store, reader) or tuple_network_value(store, reader)

    def resolve_tree(self, term: Term, facts: Facts) -> Term | None:
        found = register_network_value(term, self, facts)
        return found and self(found, facts)
