"""Starts Chromium, on the network that the calling test is on."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)
expect.set_options(timeout=120_000)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=FLAGS.split())
