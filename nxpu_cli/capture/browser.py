"""Opens a page in the user's Chromium, and fetches the traces of its frames and workers."""

from __future__ import annotations

import base64
import contextlib
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from grammar.diagnostics import BadInput

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
FLAGS = (
    "--enable-unsafe-webgpu",
    # The browser's own traffic is switched off, so that only the page's requests leave it.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)
POLL_MS = 50
TAKE = "globalThis.nxpuTake?.()"
END = b'{"op":"end"}\n'


@dataclass(frozen=True, slots=True)
class BrowserSettings:
    """Recording ends after `idle` seconds of quiet (never, if `headed`), or at `timeout`."""

    executable: str | None = None
    headed: bool = False
    idle: float = 5.0
    timeout: float | None = None


def recorder_script(name: str = "recorder.js") -> str:
    return (files("nxpu_cli.capture.recorders") / name).read_text(encoding="utf-8")


def find_browser(wanted: str | None) -> str:
    for name in (wanted,) if wanted else BROWSERS:
        if path := shutil.which(name):
            return path
    raise BadInput(
        f"there is no browser at '{wanted}'" if wanted else "no Chromium was found on PATH",
        help="install Chromium or Chrome, or give its path with --browser",
    )


def record_page(url: str, folder: Path, settings: BrowserSettings) -> list[str]:
    """Leaves a trace in `folder` for each frame and worker. Returns the page's own errors."""
    try:
        from playwright.sync_api import Error, sync_playwright
    except ImportError:
        raise BadInput(
            "recording a page needs Playwright",
            help="install nxpu's `browser` extra, or `pip install playwright`",
        ) from None
    executable = find_browser(settings.executable)
    try:
        with interrupts() as interrupted, sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=executable,
                headless=not settings.headed,
                args=list(FLAGS),
                handle_sigint=False,
                chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
            )
            visit = Visit(browser.new_page(), folder, Error)
            visit.open(url)
            visit.watch(settings, interrupted)
            visit.finish()
            browser.close()
    except Error as error:
        raise BadInput(f"the browser failed on {url}: {error.message.splitlines()[0]}") from None
    return visit.errors


@contextlib.contextmanager
def interrupts() -> Iterator[threading.Event]:
    """Turns Ctrl-C into a flag, so that it ends the recording and keeps it."""
    flag = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return
    previous = signal.signal(signal.SIGINT, lambda *_: flag.set())
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, previous)


class Visit:
    def __init__(self, page: Any, folder: Path, gone: type[Exception]) -> None:
        self.page = page
        self.folder = folder
        self.gone = gone  # what Playwright raises for a frame or worker that has ended
        self.errors: list[str] = []
        self.requests: set[Any] = set()
        self.traces: dict[str, Path] = {}
        self.whole: dict[Path, int] = {}  # the length of each trace, up to its last whole record
        self.crashed = False
        script = recorder_script() + recorder_script("outbox.js") + "undefined"
        page.add_init_script(script)
        page.on("worker", lambda worker: self.ask(worker, script))
        page.on("pageerror", lambda error: self.errors.append(error.message))
        page.on("crash", lambda _: setattr(self, "crashed", True))
        page.on("request", lambda request: self.note(request))
        page.on("requestfinished", lambda request: self.requests.discard(request))
        page.on("requestfailed", lambda request: self.requests.discard(request))

    def note(self, request: Any) -> None:
        if request.resource_type in ("fetch", "xhr") and urlsplit(request.url).scheme != "blob":
            self.requests.add(request)

    def open(self, url: str) -> None:
        response = self.page.goto(url, wait_until="domcontentloaded", timeout=0)
        if response is not None and response.status >= 400:
            raise BadInput(f"{url} answered with status {response.status}")

    def ask(self, realm: Any, script: str) -> Any:
        try:
            return realm.evaluate(script)
        except self.gone:
            return None

    def fetch(self) -> list[dict[str, Any]]:
        """Appends what each outbox holds to its file, and pauses if none held anything."""
        realms = [*self.page.frames, *self.page.workers]
        parcels = [parcel for realm in realms if (parcel := self.ask(realm, TAKE))]
        for parcel in parcels:
            path = self.folder / f"{len(self.traces)}.nxtrace"
            path = self.traces.setdefault(str(parcel["id"]), path)
            with path.open("ab") as file:
                file.write(base64.b64decode(parcel["data"]))
                if parcel["whole"]:
                    self.whole[path] = file.tell()
        if not any(parcel["data"] for parcel in parcels):
            with contextlib.suppress(self.gone):
                self.page.wait_for_timeout(POLL_MS)
        return parcels

    def watch(self, settings: BrowserSettings, interrupted: threading.Event) -> None:
        start = active = time.monotonic()
        while not (self.page.is_closed() or self.crashed or interrupted.is_set()):
            parcels = self.fetch()
            now = time.monotonic()
            if self.requests or any(parcel["data"] or parcel["busy"] for parcel in parcels):
                active = now
            if settings.timeout is not None and now - start > settings.timeout:
                return
            if not settings.headed and now - active > settings.idle:
                return

    def finish(self) -> None:
        """Ends each trace after its last whole record, as the page may still be running."""
        if self.crashed:
            raise BadInput("the page crashed, so its trace was cut off")
        for path in self.traces.values():
            with path.open("ab") as file:
                file.truncate(self.whole.get(path, 0))
                file.write(END)
