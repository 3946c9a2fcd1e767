"""The page, opened from its file in real Chromium."""

import json

import numpy as np
import pytest

from nxpu_cli.capture.browser import FLAGS
from tests.support.command import floats
from tests.support.example_networks import resnet_case
from tests.support.kernels import CONV, MATMUL, entry, kernel

TWO_LINES = kernel("if (i >= p.n) { return; }\n  let a = exp(x[i]);\n  y[i] = sin(a);")
HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $data ${x} \u00e9\U0001f600'


@pytest.fixture(scope="module")
def browser(chromium):
    api = pytest.importorskip("playwright.sync_api", reason="needs the browser extra")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=list(FLAGS))


@pytest.fixture
def report(browser, work):
    """Opens r.html. It must raise no error, and ask for nothing but itself."""
    page, problems, requests = browser.new_page(offline=True), [], []
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    address = (work.folder / "r.html").as_uri()

    visits = []

    def opened():
        visits.append(address)
        page.goto(address)
        return page

    yield opened
    page.close()
    assert (problems, requests) == ([], visits)


def texts(page, selector):
    return [text.strip() for text in page.locator(selector).all_text_contents()]


def selected(page):
    return page.text_content('.node[aria-selected="true"] p')


def test_ops_and_their_lines_select_each_other(work, report):
    work.compile(TWO_LINES, "--param n=9 --report r.html")
    page = report()
    assert texts(page, ".node b") == work.model().ops == ["EXP", "SIN"]
    assert texts(page, ".line") == [line.strip() for line in TWO_LINES.splitlines()]
    assert "sin(exp(x[i]))" in page.text_content("#formulas")
    page.click(".node:has-text('SIN')")
    assert texts(page, ".line.lit") == ["y[i] = sin(a);"]
    page.keyboard.press("ArrowUp")
    assert texts(page, ".line.lit") == ["let a = exp(x[i]);"]
    page.click(".line:has-text('sin(a)')")
    assert selected(page) == "SIN"
    page.fill("#search", "exp")
    assert selected(page) == "EXP" and "SIN" in texts(page, ".node.faded b")


def test_devices_declines_transfers_and_assumed_values(work, report):
    source = CONV.replace("y[i] = sum", "y[i] = exp(sum)")
    work.compile(source, "--symbolic-dim 5 --device nnapi --report r.html")
    page = report()
    assert texts(page, ".node:has(.cpu) b") == ["CONV_2D"]
    assert texts(page, ".node:has(.npu) b") == ["EXP"]
    assert page.locator("path.transfer").count() == 1
    page.click(".node:has-text('CONV_2D')")
    assert "filter is not constant" in page.text_content("#selected .note")
    overview = page.text_content("#overview")
    assert "cpu → nnapi180 bytes" in overview and "--param ci=5" in overview


def test_each_quantized_op_shows_its_own_error(work, report):
    np.savez(work.folder / "s.npz", x=floats(8, 90))
    flags = "--param n=90 --precision int8 --calibration s.npz --report r.html --report r.json"
    assert "dB after" not in work.compile(TWO_LINES, flags).stderr
    measured = json.loads(work.read("r.json"))["models"][0]["accuracy"]["ops"]
    page = report()
    assert len(measured) == 2
    for op in measured:
        (shown,) = texts(page, f".node:has(b:text-is('{op['op']}')) .chip")
        assert float(shown.removesuffix(" dB")) == pytest.approx(op["snr_db"], abs=0.051)


def test_each_model_can_be_chosen(work, report):
    source = TWO_LINES + entry("other", "if (i < p.n) { y[i] = abs(x[i]); }")
    work.compile(source, "--param n=9 --no-fuse --report r.html")
    page = report()
    assert texts(page, ".node b") == ["EXP", "SIN"]
    page.select_option("#models", "other.tflite")
    assert texts(page, ".node b") == ["ABS"]


def test_an_op_deep_in_resnet18_is_found_and_shown(work, report):
    commands = pytest.importorskip("benchmarks.commands", reason="needs the examples extra")
    commands.save(resnet_case()[0], work.folder)
    work.nxpu("compile pipeline.toml --verify none --device nnapi --report r.html")
    page = report()
    assert texts(page, ".node b") == work.model().ops
    page.fill("#search", "fully")
    assert selected(page) == "FULLY_CONNECTED"
    assert page.input_value("#files").endswith("classifier.wgsl") and texts(page, ".line.lit")
    row = page.locator('.node[aria-selected="true"]').bounding_box()
    assert page.evaluate("document.getElementById('graph').scrollTop") > 0
    assert 0 < row["y"] < page.viewport_size["height"] - row["height"]


def test_an_op_from_an_included_file_shows_its_line(work, report):
    line = "fn bend(v: f32) -> f32 { return tanh(v); }"
    work.write("bend.wgsl", f"// unused\n{line}\n")
    source = '#include "bend.wgsl"\n' + kernel("if (i < p.n) { y[i] = bend(x[i]); }")
    work.compile(source, "--param n=9 --report r.html")
    page = report()
    assert texts(page, ".line.lit") == [line]
    assert page.get_attribute(".line.lit", "data-line") == "2"


def test_names_and_source_stay_text(work, report):
    file, buffer = "<img src=x onerror=alert(1)>.wgsl", "<b>&amp;"
    work.write(file, f"// {HOSTILE}\n{TWO_LINES}")
    step = f'kernel = "{file}"\nparams = {{ n = 9 }}\nbind = {{ x = "{buffer}" }}'
    work.write("p.toml", f'outputs = ["y"]\n[[step]]\n{step}\n')
    work.nxpu("compile p.toml --report r.html")
    page = report()
    assert texts(page, ".line")[0] == f"// {HOSTILE}"
    assert texts(page, "#files option") == [file]
    assert f"input {buffer}" in texts(page, ".node p")
    assert page.locator("img").count() == 0


def test_the_same_compile_gives_the_same_page(work):
    for name in ("a.html", "b.HTML"):
        work.compile(MATMUL, f"--symbolic-dim 3 --device nnapi --report {name}")
    assert work.read("a.html").startswith(b"<!doctype html>")
    assert work.read("a.html") == work.read("b.HTML")
