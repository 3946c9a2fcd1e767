from dataclasses import replace

import pytest

from lowering.devices.drift import DECLINED, FAILED, TAKEN, Drift, check_profile
from lowering.devices.fault_probes import fault_probes
from lowering.devices.op_context import Survey
from lowering.devices.probes import probes
from lowering.devices.profile_file import load_profile
from lowering.graph.table import OPERATIONS
from tests.support.devices import installed

HOST = load_profile("cpu")
PROBES = {probe.label: probe for probe in probes()}


def drift(profile, *labels):
    return check_profile(profile, HOST, [PROBES[n] for n in labels]).drift


def test_the_interpreter_exposes_false_claims_and_false_denials():
    labels = ("ADD float32", "ADD uint32", "SIN int8", "LESS int32", "TILE bool")
    assert drift(HOST, *labels) == ()
    assert drift(replace(HOST, limits=()), *labels) == (
        Drift("ADD uint32", TAKEN, FAILED),
        Drift("SIN int8", TAKEN, FAILED),
    )
    assert drift(replace(HOST, support=()), "ADD float32") == (Drift("ADD float32", FAILED, TAKEN),)


def test_vela_exposes_a_profile_of_the_wrong_device():
    pytest.importorskip("ethosu")
    mislabelled = replace(load_profile("ethos-u85"), tool_config="ethos-u55-128")
    labels = ("ADD int8", "ADD float32", "DIV int8", "SELECT_V2 int8", "HARD_SWISH float32")
    assert drift(mislabelled, *labels) == (
        Drift("DIV int8", TAKEN, DECLINED),
        Drift("SELECT_V2 int8", TAKEN, DECLINED),
    )


@pytest.mark.parametrize("device", ["gpu", "micro"])
def test_a_runtime_exposes_an_op_that_it_computes_wrongly(device):
    profile = installed(device)
    wrong = {"gpu": "of a vector", "micro": "int8(12, 64), a scale a row"}[device]
    asked = [next(probe for probe in fault_probes() if probe.label.endswith(wrong))]
    assert check_profile(profile, HOST, asked).drift == ()
    (found,) = check_profile(replace(profile, limits=()), HOST, asked).drift
    assert (found.claimed, found.found) == (TAKEN, FAILED)


def test_the_cpu_takes_every_type_that_nxpu_may_write():
    contexts = [
        Survey().visit(probe.op) for probe in PROBES.values() if probe.op.kind in OPERATIONS
    ]
    written = [
        context for context in contexts if context.main.dtype in OPERATIONS[context.op.kind].dtypes
    ]
    assert len(written) > 300
    assert [
        (context.op.kind, context.main.dtype) for context in written if HOST.decline(context)
    ] == []
