import multiprocessing
import os
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from deploy.websocket_client import TIMEOUT_SECONDS, PolicyClient
from playwright.sync_api import expect, sync_playwright
from websockets.sync.client import connect as connect_websocket

from t2da.serve import Access, create_app
from t2da.serve.server import bind_socket, create_server, get_url
from t2da.study.local_executor import PRELOADED_MODULES


@contextmanager
def run_server(run, **options):
    """Yield a client of a real server, which listens on loopback regardless of `access`."""
    server = create_server(create_app(run, **options))
    with bind_socket(Access(), 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)  # the first start waits for the fork server's imports
            with httpx.Client(base_url=get_url(listener), timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session", autouse=True)
def fork_rollout_workers():
    """Rollout workers are forks of the studies' fork server, so that the libraries are imported once."""
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("t2da.serve.worker.START_METHOD", "forkserver")
        yield


@pytest.fixture
def serve():
    """serve(run, **options) is a client of a server that lasts for the test."""
    with ExitStack() as stack:
        yield lambda run, **options: stack.enter_context(run_server(run, **options))


@pytest.fixture
def connect():
    """connect(client, **options) is a WebSocket client of that server, which lasts for the test."""
    with ExitStack() as stack:

        def open_connection(client, path="", **options):
            url = f"ws://127.0.0.1:{client.base_url.port}{path}"
            connection = connect_websocket(url, proxy=None, open_timeout=TIMEOUT_SECONDS, **options)
            return PolicyClient(stack.enter_context(connection))

        yield open_connection


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="session")
def client(quick_run):
    """A client of a shared Point-Robot server with the default settings."""
    with run_server(quick_run()) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:  # it turns off Chromium's own background networking
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """visit(client) opens a server's page. A script error, a dialog or an outside request fails the test."""
    errors = []
    with ExitStack() as stack:

        def open_page(client, **options):
            page, base_url = stack.enter_context(browser.new_page(**options)), str(client.base_url)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
            page.on(
                "console", lambda message: "Content Security" in message.text and errors.append(message.text)
            )
            page.on(
                "request",
                lambda request: request.url.startswith((base_url, "data:")) or errors.append(request.url),
            )
            page.goto(base_url)
            return page

        yield open_page
    assert not errors
