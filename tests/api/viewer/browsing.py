"""A served log, and a headless browser that reaches nothing by itself."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from refold.cli.lookup import find_run
from refold.projections.builtin import BUILTIN_KEYS
from refold.viewer.server import serving

CHROMIUM = shutil.which("chromium")
FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM or "chromium", args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def viewing(log, keys=BUILTIN_KEYS):
    return serving(log, keys, find_run)
