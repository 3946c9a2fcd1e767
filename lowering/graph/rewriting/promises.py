"""What the optimizer may take for granted."""

from __future__ import annotations

from grammar.frozen import frozen


@frozen
class Promises:
    """`finite` is `--assume-finite`. A `quantized` model will round every tensor coarsely."""

    finite: bool = False
    quantized: bool = False


NO_PROMISES = Promises()
