"""What the user asked of this stage. Importable without NumPy, for `--help`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Literal

from grammar.frozen import frozen

if TYPE_CHECKING:
    from lowering.language.vocabulary import Vocabulary

Role = Literal["tokens", "position", "length", "mask", "logits"]
DEFAULT_LENGTHS = 16, 128
BUNDLE_HEADER_BYTES = 1 << 14
"""LiteRT-LM's builder puts the time and a random number in these. All that follows repeats."""


@frozen
class Language:
    """Without `lengths`, a model for the CPU takes prompts of any length, and its caches grow.

    `roles` has the ports whose use was stated. With a `vocabulary`, a bundle is written too.
    """

    lengths: tuple[int, ...] = ()
    roles: Mapping[str, Role] = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
