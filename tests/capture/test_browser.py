"""Real Chromium, on pages that are served from localhost."""

import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from nxpu_cli.capture.browser import FLAGS, page_route
from nxpu_cli.capture.recorders import recorder_script
from tests.support.command import Model, nxpu
from tests.support.graphs import run_once as run

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")

HEAD = '<!doctype html><link rel="icon" href="data:,">'
PAGES = {
    "page.html": '<script src="network.js"></script>',
    "worker.html": '<script>new Worker("worker.js")</script>',
    # The recorder enters a worker that already runs, so on a busy machine it could come too late.
    "worker.js": """const start = () =>
        self.nxpuTake ? importScripts("network.js") : setTimeout(start, 10); start()""",
    "idle.html": "<script>missing()</script>",
    "corners.html": '<script src="recorder.js"></script><script src="corners.js"></script>',
    "own.html": """<script src="recorder.js"></script>
        <script>const parts = [], recording = nxpuRecord((bytes) => parts.push(...bytes))</script>
        <script src="network.js"></script>""",
}


@pytest.fixture
def site(chromium, tmp_path_factory):
    """The address of the pages, and the paths that were asked for."""
    folder, requests = tmp_path_factory.mktemp("site"), []
    shutil.copytree(Path(__file__).parent / "site", folder, dirs_exist_ok=True)
    (folder / "recorder.js").write_text(recorder_script())
    for name, body in PAGES.items():
        (folder / name).write_text(HEAD * name.endswith(".html") + body)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_recorded_page_compiles_to_what_the_page_computes(chromium, site, tmp_path):
    address, requests = site
    recorded = nxpu("capture", "-o", tmp_path / "a", "--idle", 2, f"{address}/page.html")
    assert "recorded 2 runs of 1 dispatch;" in recorded.stderr
    assert requests == ["/page.html", "/network.js"]
    compiled = nxpu("compile", tmp_path / "a/pipeline.toml", "-o", tmp_path)
    assert "matches the program's recorded outputs in 2 runs" in compiled.stderr

    # A second visit gives the answer for a new input. This page loads the recorder itself.
    x = np.random.default_rng(0).normal(size=8).astype(np.float32)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=list(FLAGS))
        page = browser.new_page(proxy=page_route())
        page.goto(f"{address}/own.html")
        trace = page.evaluate("network.then(() => recording.stop()).then(() => parts)")
        expected = page.evaluate("async (x) => (await network)(x)", x.tolist())
    actual = run(tmp_path / "output.tflite", {"x": x})["y"]
    np.testing.assert_allclose(actual.ravel(), expected, rtol=1e-5, atol=1e-6)
    assert 0 < np.count_nonzero(expected) < len(expected)

    (tmp_path / "own.nxtrace").write_bytes(bytes(trace))
    nxpu("capture", "-o", tmp_path / "b", tmp_path / "own.nxtrace")
    for name in ("pipeline.toml", "weights/w.bin", "samples/0002/out/y.bin"):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()


def test_each_call_is_in_the_model_or_is_an_error(chromium, site, tmp_path):
    errors = {
        "early": "`image` comes from a canvas, or a texture from before the recording",
        "refused": "a call of writeBuffer that WebGPU refused",
        "iterator": "a list given as an iterator",
        "unknown": "a call of GPUQueue.fill",
    }
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=list(FLAGS))
        page = browser.new_page(proxy=page_route())
        page.goto(f"{site[0]}/corners.html")
        for name in ("texture", *errors):
            (tmp_path / f"{name}.nxtrace").write_bytes(bytes(page.evaluate(f"corners.{name}()")))
    for name, message in errors.items():
        trace = tmp_path / f"{name}.nxtrace"
        assert message in nxpu("capture", "-o", tmp_path / name, trace, status=1).stderr
    nxpu("capture", "-o", tmp_path / "m.tflite", tmp_path / "texture.nxtrace")
    image = np.float32([5, 6, 7, 8])
    np.testing.assert_array_equal(Model(tmp_path / "m.tflite")(image=image)["y"], 3 * image)


def test_a_worker_is_recorded(site, tmp_path):
    recorded = nxpu("capture", "-o", tmp_path, "--idle", 2, f"{site[0]}/worker.html")
    assert "inputs: x\n" in recorded.stderr


def test_an_idle_page_gets_a_message_and_no_other_host_is_contacted(site, tmp_path):
    log = tmp_path / "net.json"
    url, flags = f"{site[0]}/idle.html", ("--idle", 1, f"--browser-flag=--log-net-log={log}")
    result = nxpu("capture", "-o", tmp_path / "out", *flags, url, status=1)
    assert f"{url} never used WebGPU; the page threw: missing is not defined" in result.stderr
    assert not (tmp_path / "out").exists()

    network = json.loads(log.read_text())
    kinds = network["constants"]["logEventTypes"]
    sent = {kinds[name] for name in ("UDP_BYTES_SENT", "HOST_RESOLVER_MANAGER_JOB")}
    assert [event for event in network["events"] if event["type"] in sent] == []
    attempts = [e for e in network["events"] if e["type"] == kinds["TCP_CONNECT_ATTEMPT"]]
    addresses = {attempt.get("params", {}).get("address") for attempt in attempts} - {None}
    assert addresses == {site[0].removeprefix("http://")}
