import contextlib
import threading

import pytest

from gangflow.cli.web.pages import Pages
from gangflow.cli.web.server import Server
from support.project import TOOL

from .chromium import chromium
from .site import Site


@pytest.fixture(scope="module")  # and no longer: it keeps an event loop running in this thread
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    """It must end with no error in its console, where a breach of its policy would show."""
    with browser.new_context() as context:
        context.set_default_timeout(120_000)
        page, errors = context.new_page(), []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture
def ui(project):
    """Starts `gangflow ui` in the project's folder."""

    def start(*options):
        command = project.command(TOOL, "ui", "--port", 0, *options)
        return Site(command.wait_for(r"http://127\.0\.0\.1:\d+")[0], command)

    return start


@pytest.fixture
def serve():
    """Serves a store from this process, for tests that count its calls."""
    with contextlib.ExitStack() as stack:

        def start(store):
            server = stack.enter_context(Server(Pages(store), 0))
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.shutdown)
            return Site(server.url)

        yield start
