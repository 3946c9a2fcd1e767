"""Records both networks, compiles them, and compares each with its page on new inputs.

npm install --prefix examples/tfjs && python examples/tfjs/check.py
"""

import functools
import http.server
import json
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from playwright.sync_api import sync_playwright

from nxpu_cli.capture.browser import FLAGS, find_browser, page_route

TOLERANCE = 1e-4


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def page_results(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser(None), args=FLAGS)
        page = browser.new_page(proxy=page_route())
        page.goto(url)
        return page.evaluate("results")


def check(url, folder):
    manifest, report = folder / "pipeline.toml", folder / "report.json"
    subprocess.run(["nxpu", "capture", "-o", folder, url], check=True)
    subprocess.run(["nxpu", "compile", manifest, "-o", folder, "--report", report], check=True)
    run = Interpreter(model_path=str(folder / "output.tflite")).get_signature_runner()
    ((name, port),) = run.get_input_details().items()
    worst = 0.0
    for result in page_results(f"{url}&seed=2"):
        (actual,) = run(**{name: np.float32(result["input"]).reshape(port["shape"])}).values()
        expected = np.array(result["output"])
        worst = max(worst, np.abs(actual.ravel() - expected).max() / np.abs(expected).max())

    steps = tomllib.loads(manifest.read_text(encoding="utf-8"))["step"]
    kernels = {step["kernel"] for step in steps if "kernel" in step}
    misses = json.dumps(json.loads(report.read_text(encoding="utf-8"))["misses"])
    native = [kernel for kernel in kernels if Path(kernel).name + ":" not in misses]
    print(f"{folder.name}: {len(native)} of {len(kernels)} kernels native, error {worst:.1e}")
    return worst < TOLERANCE


def main():
    output = Path(sys.argv[1] if len(sys.argv) > 1 else "build/tfjs")
    handler = functools.partial(Files, directory=Path(__file__).parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/?network="
        agreed = [check(address + name, output / name) for name in ("cnn", "transformer")]
    if not all(agreed):
        raise SystemExit("a model differs from its page")


if __name__ == "__main__":
    main()
