"""Opens a page in the user's Chromium, and fetches the traces of its frames and workers."""

from __future__ import annotations

import asyncio
import base64
import os
import shutil
import threading
import time
from pathlib import Path
from typing import Any
from urllib.request import getproxies

from grammar.diagnostics import BadInput
from lowering.recording.inference.choices import BrowserSettings
from lowering.recording.inference.routine import Progress
from nxpu_cli.capture.program import interrupts
from nxpu_cli.capture.recorders import recorder_script

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
NOWHERE = "nxpu.invalid"
FLAGS = (
    "--enable-unsafe-webgpu",
    # The browser's own traffic is switched off, so that only the page's requests leave it.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    # Chromium still asks Google for accounts and updates. Those requests get a proxy whose name
    # fails without a look-up; the page gets its own route from `page_route`.
    f"--proxy-server=http://{NOWHERE}",
    f"--host-resolver-rules=MAP {NOWHERE} ~NOTFOUND",
)
POLL_SECONDS = 0.05
PATIENCE_SECONDS = 10
"""How long a page that is being stopped may stay silent."""
END = b'{"op":"end"}\n'


def find_browser(wanted: str | None) -> str:
    for name in (wanted,) if wanted else BROWSERS:
        if path := shutil.which(name):
            return path
    raise BadInput(
        f"there is no browser at '{wanted}'" if wanted else "no Chromium was found on PATH",
        help="install Chromium or Chrome, or give its path with --browser",
    )


def page_route() -> Any:
    """The user's own proxy, if there is one, as Playwright takes it."""
    proxies = getproxies()
    server = proxies.get("https") or proxies.get("http")
    direct = ("localhost", "127.0.0.1", "[::1]", proxies.get("no", "") if server else "*")
    return {"server": server or f"http://{NOWHERE}", "bypass": ",".join(filter(None, direct))}


def record_page(url: str, folder: Path, settings: BrowserSettings, progress: Progress) -> list[str]:
    """Leaves a trace in `folder` for each frame and worker. Returns the page's own errors."""
    try:
        from playwright.async_api import Error, async_playwright
    except ImportError:
        raise BadInput(
            "recording a page needs Playwright",
            help="pip install playwright",
        ) from None
    executable = find_browser(settings.executable)

    async def visit(interrupted: threading.Event) -> list[str]:
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(
                executable_path=executable,
                headless=not settings.headed,
                args=[*FLAGS, *settings.flags],
                handle_sigint=False,
                chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
            )
            page = Visit(await browser.new_page(proxy=page_route()), folder, Error, progress)
            await page.record(url, settings, interrupted)
            await browser.close()
            return page.errors

    try:
        with interrupts() as interrupted:
            return asyncio.run(visit(interrupted))
    except Error as error:
        raise BadInput(f"the browser failed on {url}: {error.message.splitlines()[0]}") from None


class Visit:
    def __init__(self, page: Any, folder: Path, gone: type[Exception], progress: Progress) -> None:
        self.progress = progress
        self.page = page
        self.folder = folder
        self.gone = gone  # what Playwright raises for a frame or worker that has ended
        self.errors: list[str] = []
        self.requests: set[Any] = set()
        self.traces: dict[str, Path] = {}
        self.whole: dict[Path, int] = {}  # the length of each trace, up to its last whole record
        self.active = time.monotonic()
        self.is_stopping = self.has_crashed = False

    async def record(
        self, url: str, settings: BrowserSettings, interrupted: threading.Event
    ) -> None:
        await self.prepare()
        start, work = time.monotonic(), asyncio.create_task(self.follow(url, settings))
        while not (work.done() or self.has_crashed):
            await asyncio.sleep(POLL_SECONDS)
            now, size = time.monotonic(), sum(self.whole.values())
            self.progress(f"recording the page: {now - start:.0f} s, {size / 1e6:.1f} MB", 0, 1)
            if self.is_stopping:
                if now - self.active > PATIENCE_SECONDS:
                    break
            elif interrupted.is_set() or now - start > (settings.timeout or float("inf")):
                self.is_stopping, self.active = True, now
        if self.has_crashed or not work.done():
            work.cancel()
            fate = "crashed" if self.has_crashed else "does not answer"
            raise BadInput(f"the page {fate}, so its trace was cut off")
        await work
        self.close_traces()

    async def prepare(self) -> None:
        script = recorder_script() + recorder_script("outbox.js") + "undefined"
        await self.page.add_init_script(script)
        handlers = {
            "worker": lambda worker: self.ask(worker, script),
            "pageerror": lambda error: self.errors.append(error.message),
            "crash": lambda _: setattr(self, "has_crashed", True),
            "request": lambda request: self.note(request),
            "requestfinished": lambda request: self.requests.discard(request),
            "requestfailed": lambda request: self.requests.discard(request),
        }
        for event, handler in handlers.items():
            self.page.on(event, handler)

    def note(self, request: Any) -> None:
        """A page that waits for its scripts or its weights is not idle."""
        if request.resource_type in ("fetch", "xhr", "script") and request.url.startswith("http"):
            self.requests.add(request)

    async def ask(self, realm: Any, script: str) -> Any:
        try:
            return await realm.evaluate(script)
        except self.gone:
            return None

    async def follow(self, url: str, settings: BrowserSettings) -> None:
        """Fetches the traces until the page is closed, or each has ended."""
        response = await self.page.goto(url, wait_until="commit", timeout=0)
        if response is not None and response.status >= 400:
            raise BadInput(f"{url} answered with status {response.status}")
        self.active = time.monotonic()
        while not self.page.is_closed():
            stopping, asked = self.is_stopping, time.monotonic()
            parcels = await self.fetch(stopping)
            if stopping and all(parcel["ended"] for parcel in parcels):
                return
            waits = self.requests or any(parcel["busy"] for parcel in parcels)
            if any(parcel["data"] for parcel in parcels) or (waits and not stopping):
                self.active = time.monotonic()
            if not any(parcel["data"] for parcel in parcels):
                await asyncio.sleep(POLL_SECONDS)
            if not (stopping or settings.headed) and asked - self.active > settings.idle:
                self.is_stopping, self.active = True, time.monotonic()

    async def fetch(self, stopping: bool) -> list[dict[str, Any]]:
        """Appends what each outbox holds to its file."""
        script = f"globalThis.nxpuTake?.({str(stopping).lower()})"
        realms = [*self.page.frames, *self.page.workers]
        parcels = [parcel for realm in realms if (parcel := await self.ask(realm, script))]
        for parcel in parcels:
            path = self.folder / f"{len(self.traces)}.nxtrace"
            path = self.traces.setdefault(str(parcel["id"]), path)
            with path.open("ab") as file:
                file.write(base64.b64decode(parcel["data"]))
                if parcel["whole"] and file.tell():
                    self.whole[path] = file.tell() - len(END) * bool(parcel["ended"])
        return parcels

    def close_traces(self) -> None:
        """The trace of a frame, worker or window that has gone ends with its last whole record."""
        for path in self.traces.values():
            if path not in self.whole:
                path.unlink()
                continue
            with path.open("ab") as file:
                file.truncate(self.whole[path])
                file.write(END)
