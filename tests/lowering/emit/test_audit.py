"""The second reader refuses bytes that are not the graph's."""

import pytest

from grammar.diagnostics import CompilerBug
from lowering.emit import serialize
from lowering.emit.audit import audit
from tests.support.graphs import Sketch


def signatures(kind="ADD", shape=(2, 3), key="main", is_swapped=False):
    s = Sketch()
    operands = s.x(*shape), s.normal(*shape)
    return {key: s.done(s.op(kind, *(operands[::-1] if is_swapped else operands)))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "MUL"}, "the code of ADD"),
        ({"shape": (3, 2)}, "the shape of"),
        ({"key": "other"}, "a signature"),
        ({"is_swapped": True}, "the number of a tensor"),
    ],
)
def test_another_model_is_refused(change, message):
    audit(serialize(signatures()), signatures())
    with pytest.raises(CompilerBug, match=message):
        audit(serialize(signatures(**change)), signatures())


def test_a_model_that_is_cut_short_is_refused():
    with pytest.raises(CompilerBug, match="the size of"):
        audit(serialize(signatures())[:-20], signatures())
