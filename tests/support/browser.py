"""Chromium helpers that fail a test if its page makes an outside request or logs an error."""

import asyncio
import atexit
import io
import os
import re
import shutil
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from PIL import Image as PIL
from PIL import ImageColor

from openvlharness.media.draw import PALETTE

NAMES = ("chromium", "chromium-browser", "google-chrome")
QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


@contextmanager
def chromium():
    """The session's one browser. Hold it for a module at most: meanwhile no async test can run."""
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("needs Chromium on PATH (on Debian: apt-get install chromium)")
    outer = asyncio._get_running_loop()
    browser, loop = _launch_browser(path)
    with _as_running(loop, then=outer):
        yield browser


@cache
def _launch_browser(path):
    from playwright.sync_api import sync_playwright

    playwright = sync_playwright().start()
    browser = playwright.chromium.launch(executable_path=path, args=QUIET)
    loop = asyncio.get_running_loop()

    @atexit.register
    def close():
        with _as_running(loop):
            browser.close()
            playwright.stop()

    return browser, loop


@contextmanager
def _as_running(loop, then=None):
    """Playwright leaves its paused loop marked as this thread's, which would shut out any other."""
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(then)


@contextmanager
def offline_page(browser, file, **options):
    """The HTML `file`, opened. `options` are those of Playwright's `new_page`."""
    with watched_page(browser, file.as_uri(), offline=True, **options) as page:
        yield page


@contextmanager
def watched_page(browser, url, *, expected=(), **options):
    """It may request nothing but what is under `url`, and log only what has an `expected` start."""
    faults = []

    def requested(request):
        if not request.url.startswith((re.split("[?#]", url)[0], "data:")):
            faults.append(f"requested {request.url}")

    def logged(message):
        if message.type in ("error", "warning") and not message.text.startswith(expected):
            faults.append(message.text)

    defaults = {"viewport": {"width": 1280, "height": 900}, "reduced_motion": "reduce"}
    with browser.new_page(**defaults | options) as page:
        page.set_default_timeout(30_000)
        page.on("request", requested)
        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.goto(url)
        assert not faults, faults
        yield page
    assert not faults, faults


def screenshot(locator):
    return PIL.open(io.BytesIO(locator.screenshot())).convert("RGB")


def colour_bounds(shot, colour):
    """The bounds of the pixels of this colour."""
    rows, columns = np.nonzero((np.abs(np.asarray(shot, int) - colour) < 40).all(axis=2))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def assert_first_box_outlines(colour, page, selector=".viewport .annotated-image"):
    """On the screen, the first box that was found lies around all that has this colour."""
    page.evaluate("document.querySelectorAll('.box-label').forEach(label => label.remove())")
    page.locator(f"{selector} img").evaluate("img => img.decode()")
    shot = screenshot(page.locator(selector))
    assert colour_bounds(shot, ImageColor.getrgb(PALETTE[0])) == pytest.approx(
        colour_bounds(shot, colour), abs=4
    )
