"""What to say about a name that is not known."""

from __future__ import annotations

from collections.abc import Iterable

MOST_LISTED = 12


def suggest(name: str, known: Iterable[str], kind: str) -> str:
    """The nearest of the `known` names, or a list of them. `kind` is their plural noun."""
    from difflib import get_close_matches

    names = list(dict.fromkeys(known))
    by_folded = {other.casefold(): other for other in names}
    if nearest := get_close_matches(name.casefold(), by_folded, n=1):
        return f"did you mean `{by_folded[nearest[0]]}`?"
    return f"the {kind} are {quoted(names)}" if names else f"there are no {kind}"


def quoted(names: Iterable[str]) -> str:
    """`a`, `b`, `c`: cut short if there are many."""
    listed = [f"`{name}`" for name in names]
    if len(listed) > MOST_LISTED:
        listed[MOST_LISTED:] = [f"and {len(listed) - MOST_LISTED} more"]
    return ", ".join(listed)
