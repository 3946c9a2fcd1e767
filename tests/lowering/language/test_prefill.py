"""Prefills and `decode`, driven as LiteRT-LM drives them, against NumPy on the whole text."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from grammar.diagnostics import BadInput, CompilerBug, Unsupported
from lowering.emit import read, serialize
from lowering.language import checking
from lowering.language.settings import Language
from lowering.language.signatures import decoder_of
from lowering.runtimes.interpreter import Session
from tests.support.decoders import CONTEXT, WORDS, Form

TOKENS = np.random.default_rng(1).integers(WORDS, size=CONTEXT).astype(np.int32)
MOVING_ROWS = [(f"{head} * CONTEXT", f"{head} * (now.position + 1)") for head in ("id.y", "[h")]
RATED = [("score(h, t)", "shares[h * CONTEXT + t]")]
# As engines that keep their scores in a buffer of f16 do.
ROUNDED = [(x, f"f32(f16({x}))") for x in ("score(id.y, id.x)", "shares[h * CONTEXT + t]")]


def last_logits(model, parts):
    """After prefills of (signature, tokens, width), those of `decode` for each token left."""
    interpreter = Interpreter(model_content=model)
    ports = interpreter.get_signature_runner("decode").get_input_details()
    shapes = {key: port["shape_signature"] for key, port in ports.items() if "kv_cache" in key}
    caches = {key: np.zeros(np.where(s < 0, CONTEXT, s), "f4") for key, s in shapes.items()}
    start, logits = 0, []
    left = CONTEXT - sum(count for _, count, _ in parts)
    for name, count, width in [*parts, *[("decode", 1, 1)] * left]:
        positions = np.pad(np.arange(start, start + count, dtype="i4"), (0, width - count))
        feeds = {"tokens": TOKENS[positions][None], "input_pos": positions}
        if "mask" in ports:
            feeds["mask"] = checking.causal_mask(positions, CONTEXT)
        caches = interpreter.get_signature_runner(name)(**feeds, **caches)
        logits += [caches.pop("logits").ravel()] if name == "decode" else []
        start += count
    return np.array(logits)


def assert_right(form, model, parts):
    found, tolerance = last_logits(model, parts), 1e-4 if form.cell == "f32" else 1e-2
    np.testing.assert_allclose(found, form.logits(TOKENS)[-len(found) :], atol=tolerance)


@pytest.mark.parametrize(
    "form",
    [
        Form("by head", groups=4, cap=3.0),
        Form("by depth", groups=1, end="now.length"),
        Form("one buffer", learns_positions=True, picks="pick"),
        Form(cell="f16"),
        Form(takes_mask=True, end="CONTEXT"),
        Form(takes_mask=True),
        Form(appends_if="now.position * now.position != 50"),
        Form(attends="rate share blend", picks="pick_by_tree"),
        Form("by head", cell="packed", state=True, attends="stride"),
        Form(attends="rate_all share blend", end="CONTEXT", seed=-65504),
        Form("one buffer", rotates_cache=True, seed=0),
        Form(edits=[("now.position", "(now.length - 1)")]),
        Form("one buffer", edits=[("LAYER * CONTEXT + t", "t * 2 + LAYER")]),
        Form(attends="rate attend", edits=RATED + MOVING_ROWS),
        Form(cell="f16", attends="rate share blend", edits=ROUNDED),
    ],
)
def test_one_prefill_takes_any_length(form):
    result = form.compile(prefill="any")
    assert_right(form, result.model, [("prefill", 30, 30), ("prefill", 1, 1), ("prefill", 7, 7)])
    assert any("match the step" in each.message for each in result.diagnostics)
    assert any(f"up to {CONTEXT} tokens" in each.message for each in result.diagnostics)


@pytest.mark.parametrize(
    "form", [Form(), *(Form(window=8, attends=x) for x in ("stride", "mask", "rate share blend"))]
)
def test_fixed_prefills_may_be_padded_past_the_end_of_the_context(form):
    result = form.compile(prefill=[4, 32])
    names = [entry["signature"] for entry in result.report["models"]]
    assert names == ["prefill_4", "prefill_32", "decode"]
    parts = [("prefill_32", 32, 32), ("prefill_4", 3, 4), ("prefill_32", 11, 32)]
    assert_right(form, result.model, parts)


def test_a_window_that_is_gathered_from_a_long_cache(monkeypatch):
    monkeypatch.setattr("lowering.formula.reductions.normal_form._LONGEST_BAND", 0)
    form = Form(window=5)
    assert_right(form, form.compile(prefill=32).model, [("prefill_32", 32, 32)])


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (Form(attends="rate_all share blend", end="CONTEXT", seed=-30), "has a SELECT"),
        (Form(end="min(now.position + 2, CONTEXT)"), "just the last rows up to the position"),
        (Form(appends_if="now.position * now.position != 49"), "something other than causal"),
        (Form(attends="rate attend", edits=RATED + MOVING_ROWS[:1]), "SCATTER_ND|causal attention"),
        (Form("ring", window=8), "two positions write the same part of `keys0`"),
    ],
)
def test_a_step_that_would_see_a_later_token_is_refused_at_its_line(form, reason):
    with pytest.raises(Unsupported, match=reason) as caught:
        form.compile(prefill=4, verify="none")
    assert caught.value.diagnostic.span is not None


SKIP = "t++) {\n                let share"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("s *= 0.5", "s *= now.scale"),
        ("s *= 0.5", "s *= select(0.5, 1.0, now.length == 0)"),
        ("f32(now.position)", "f32(now.position + now.length)"),
        (SKIP, "t++) { if (t + now.length <= now.position) { continue; } let share"),
        (SKIP, "t++) { if (t < now.length) { continue; } let share"),
        ("WIDTH + i] + 0", "WIDTH + i] + table[token[1] * WIDTH + i]"),
        ("return s;", "return s + hidden[t] + places[t];"),
    ],
    ids=["scale", "flag", "offset", "window", "first row", "second token", "second mask"],
)
def test_a_setting_that_was_left_open_is_given_no_role(old, new):
    form = Form(edits=[(old, new), ("length: u32,", "length: u32, scale: f32,")])
    with pytest.raises((BadInput, Unsupported), match="is not a token|just the last rows"):
        form.compile(prefill=4, verify="none")


@pytest.fixture(scope="module")
def step():
    return read(Form().compile(verify="none").model).graph


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"tokn": "tokens"}, "no input `tokn`"),
        ({"keys0": "position"}, "not one integer"),
        ({"position": "tokens", "token": "tokens"}, "may each be the tokens"),
    ],
)
def test_a_role_must_fit_its_port(step, roles, message):
    with pytest.raises(BadInput, match=message):
        decoder_of(step, {}, Language(roles=roles), for_cpu=True)


def test_a_stated_role_wins(step):
    both = replace(step, outputs={**step.outputs, "copy": step.outputs["scores"]})
    with pytest.raises(BadInput, match="--role|may each be the logits"):
        decoder_of(both, {}, Language(), for_cpu=True)
    decoder = decoder_of(both, {}, Language(roles={"copy": "logits"}), for_cpu=True)
    assert_right(Form(), serialize(decoder.graphs), [("prefill", 40, 40)])


def test_the_check_finds_a_prefill_that_looks_ahead(step):
    decoder = decoder_of(step, {}, Language((8,)), for_cpu=True)
    graph = decoder.graphs["prefill_8"]

    def one_row_too_far(op):
        if op.kind != "GREATER_EQUAL":
            return op
        position, rows = op.inputs
        return replace(op, inputs=(position, replace(rows, data=rows.data - 1)))

    graphs = {
        **decoder.graphs,
        "prefill_8": replace(graph, ops=(*map(one_row_too_far, graph.ops),)),
    }
    with (
        Session(serialize(step)) as one,
        Session(serialize(graphs)) as many,
        pytest.raises(CompilerBug, match="`prefill_8` writes another"),
    ):
        checking.compare(decoder, one, many)


def test_rounded_activations_stay_close_to_numpy():
    form = Form()
    result = form.compile(prefill=[16], precision="int8-weights")
    found = last_logits(result.model, [("prefill_16", 16, 16)] * 2)
    expected = form.logits(TOKENS)[32:]
    assert np.sum((found - expected) ** 2) < 0.01 * np.sum(expected**2)
