import dataclasses

from grammar.frozen import frozen, frozen_by_identity


@frozen
class One:
    value: float
    note: str = dataclasses.field(default="", compare=False)


@frozen
class Other:
    value: float


@frozen_by_identity
class Alone:
    value: float


def test_equal_fields_of_one_class_are_equal():
    assert {One(1), One(1, "ignored"), One(2)} == {One(1), One(2)}
    assert One(1) != Other(1)
    assert dataclasses.replace(One(1), value=2) == One(2)
    assert repr(One(1)) == "One(value=1, note='')"


def test_a_nan_field_equals_itself():
    nan = float("nan")
    assert One(nan) == One(nan)


def test_equal_fields_do_not_make_identities_equal():
    assert Alone(1) != Alone(1)
