"""Drives the server's pages in a headless Chromium, as a user would."""

import contextlib
import json
import re
import shutil
import socket
import socketserver
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import wait_for

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
CHAT = "**/v1/chat/completions"


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver:
        path = shutil.which("chromium") or driver.chromium.executable_path
        if not Path(path).exists():
            pytest.skip("Chromium is not installed; `make browser` gets it")
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@contextlib.contextmanager
def watched_page(browser):
    """It must end without a script's error, a breach of its policy, or a call to another host."""
    page, faults, hosts = browser.new_page(), [], set()

    def note_breach(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", note_breach)
    page.on("request", lambda request: hosts.add(request.url.split(":")[1]))
    yield page
    page.close()
    assert not faults and hosts == {"//127.0.0.1"}


def say(page, text):
    """By keyboard alone. Returns the finished reply."""
    count = page.locator(".assistant").count()
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    reply = page.locator(".assistant").nth(count)
    expect(reply.locator("small")).to_contain_text(re.compile(r"^\d+ token"))
    return reply


def settle(page, **settings):
    page.get_by_text("Settings", exact=True).click()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Message").focus()


def steer(page, scripted, script):
    """Adds to each request the bias that picks a scripted reply, and returns the bodies sent."""
    bodies = []

    def add_bias(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | scripted.says[script]))

    page.route(CHAT, add_bias)
    page.goto(scripted.url)
    return bodies


def recite(page, text):
    """Answers every chat request with this text, in chunks of three characters."""
    pieces = [text[start : start + 3] for start in range(0, len(text), 3)]
    choices = [{"delta": {"content": piece}, "finish_reason": None} for piece in pieces]
    choices[-1]["finish_reason"] = "stop"
    usage = {"completion_tokens": len(pieces)}
    events = [json.dumps({"choices": [choice], "usage": usage}) for choice in choices]
    body = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def hold_chats(page):
    """Stops chat requests on their way out. Returns a function that waits for the next of them."""
    held = []
    page.route(CHAT, lambda route: held.append(route))

    def next_held():
        # Playwright runs the handler only during one of its own calls.
        wait_for(lambda: page.wait_for_timeout(0) or held)
        return held.pop(0)

    return next_held


def chart(page, title):
    return page.locator("figure", has_text=title)


def reading(page, title):
    return chart(page, title).locator("b")


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        if (port := self.server.target) is None:
            return
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=_pipe, args=(self.request, far), daemon=True).start()
            _pipe(far, self.request)


def _pipe(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def steady_address():
    """Holds one port while servers come and go behind it. Set `target` to a server's port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forwarder) as relay:
        relay.daemon_threads = True
        relay.target = None
        relay.url = f"http://127.0.0.1:{relay.server_address[1]}"
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
