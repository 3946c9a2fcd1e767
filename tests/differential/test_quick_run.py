"""A short differential run, and proof that it can fail."""

from dataclasses import replace

import pytest

from lowering.classify.tensors.labelled import KINDS
from tests.differential.compare import find_fault, generate
from tests.differential.shrink import shrunk
from tests.support.steps import require_wgpu

ONCE_FAULTY = (1466, 1556, 2202, 2626, 6386, 7192)


@pytest.mark.parametrize("number", [*range(40), *ONCE_FAULTY])
def test_the_model_the_executor_and_wgpu_agree(number):
    require_wgpu()
    assert find_fault(generate(number)) is None


def test_a_number_always_gives_the_same_kernel():
    assert [generate(n).text for n in range(20)] == [generate(n).text for n in range(20)]


def test_a_wrong_lowering_is_found_and_reduced(monkeypatch):
    monkeypatch.setitem(KINDS, "cos", "SIN")
    cases = (case for case in map(generate, range(0, 1000, 10)) if "cos(" in case.text)
    case = next(cases)
    fault = find_fault(case, on_gpu=False)
    assert fault.kind == "wrong"
    smaller = shrunk(case, fault).text
    assert "cos(" in smaller and len(smaller) < len(case.text)


def test_a_respelling_with_other_ops_is_a_fault():
    respelled = map(generate, range(9, 1000, 10))
    first = next(respelled)
    other = next(case for case in respelled if ("exp(" in case.text) != ("exp(" in first.text))
    assert find_fault(replace(first, plain=other.plain), on_gpu=False).kind == "ops"
