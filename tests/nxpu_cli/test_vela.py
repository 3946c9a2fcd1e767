import pytest

from grammar.diagnostics import BadInput, CompileError
from lowering.emit import read, serialize
from lowering.graph.builder import Builder
from lowering.runtimes import vela
from lowering.runtimes.vela import run_vela
from tests.support.graphs import kinds
from tests.support.networks import ON_EVERY_ETHOS, one
from tests.support.quantized import Network

pytest.importorskip("ethosu.vela")

QUICK_ALLOCATOR = ("--tensor-allocator", "LinearAlloc")


def side_by_side(names):
    """Several networks in one model, since Vela is slow to start."""
    builder, inputs, outputs, draws = Builder(), {}, {}, {}
    for name in names:
        net = ON_EVERY_ETHOS[name]
        results = builder.inline(net.graph, net.graph.inputs)
        inputs |= {f"{name} {key}": tensor for key, tensor in net.graph.inputs.items()}
        outputs |= {f"{name} {key}": tensor for key, tensor in results.items()}
        draws |= {f"{name} {key}": draw for key, draw in net.draws.items()}
    return serialize(Network(builder.finish(inputs, outputs), draws).quantized(count=4).graph)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ("ethos-u55-128", list(ON_EVERY_ETHOS)),
        ("ethos-u65-256", ["residual block", "layer norm", "attention"]),
        ("ethos-u85-256", list(ON_EVERY_ETHOS)),
    ],
)
def test_vela_takes_int8_models_whole(config, names):
    result = run_vela(side_by_side(names), config, QUICK_ALLOCATOR)
    assert (result.cpu_operators, result.refusals) == (0, ())
    assert result.cycles > 0 and result.milliseconds > 0
    assert set(kinds(read(result.model).graph)) == {"CUSTOM"}
    assert [each.level for each in result.diagnostics] == ["info"]


def test_what_vela_leaves_on_the_cpu_is_a_warning_with_its_reasons():
    result = run_vela(serialize(one("SIN").quantized().graph), "ethos-u55-128")
    assert result.cpu_operators == 3
    assert "SIN" in [refusal["op"] for refusal in result.as_json()["refusals"]]
    assert result.diagnostics[0].level == "warning"


def test_a_wrong_configuration_or_a_failure_is_a_message():
    with pytest.raises(BadInput, match="accelerator configurations"):
        run_vela(b"", "--help")
    with pytest.raises(CompileError, match="Vela failed for ethos-u55-7.*invalid choice"):
        run_vela(b"", "ethos-u55-7")


def overshooting(monkeypatch, uses):
    """Makes Vela fail as it does on large networks, once with each of `uses` bytes."""
    real, left = vela._run, list(uses)

    def run(folder, config, flags):
        if not left:
            return real(folder, config, flags)
        limit = flags[-1] if flags else 393216
        raise CompileError(f"Failed to allocate tensors. Memory used {left.pop(0)}, limit {limit})")

    monkeypatch.setattr(vela, "_run", run)


def test_a_schedule_that_overshoots_the_cache_is_tried_with_a_lower_target(monkeypatch):
    overshooting(monkeypatch, [393216 + 4000, 385216 + 100])
    result = run_vela(side_by_side(["residual block"]), "ethos-u85-256")
    assert result.cpu_operators == 0
    assert result.diagnostics[0].message.endswith("it needed --arena-cache-size 385016")


@pytest.mark.parametrize("uses", [[900_000], [393_300] * 4])
def test_a_model_that_never_fits_is_vela_s_error(monkeypatch, uses):
    overshooting(monkeypatch, uses)
    with pytest.raises(CompileError, match="Failed to allocate"):
        run_vela(b"", "ethos-u85-256")
