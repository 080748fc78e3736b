"""Launches the system's Chromium with network access restricted to 127.0.0.1."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

CHROMIUM_PATH = shutil.which("chromium")


@contextmanager
def launch_offline_browser() -> Iterator[Browser]:
    """Yield a headless browser in which every host except 127.0.0.1 fails to resolve."""
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=flags)
