"""What the page's figures say under load, through an outage and after a restart."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from support.faults import actions, conditions
from support.faults.injection import serve_faulty
from support.http.browser import chart, reading, say, settle, steady_address
from support.http.server import send_without_reading, serve
from support.processes import worker_pids

pytestmark = pytest.mark.full


def strokes(page, title):
    """The number of separate lines in a chart."""
    return chart(page, title).locator("path").first.get_attribute("d").count("M")


def test_a_dead_server_has_no_figures_and_the_next_has_its_own(page, tiny, tmp_path):
    with steady_address() as address:
        with serve_faulty(tiny, tmp_path, "--served-model-name", "old") as server:
            address.target = server.port
            page.goto(address.url)
            expect(page.locator("#model")).to_contain_text("old")
            settle(page, max_tokens=4, temperature=0)
            say(page, "A question long enough to fill a page of the cache")
            say(page, "Again")
            expect(reading(page, "hit rate")).to_contain_text(re.compile("[1-9]"))

            settle(page, max_tokens=100)
            server.faults.on_step(actions.hang, when=conditions.decoding)
            page.keyboard.type("Go on\n")
            reply = page.locator(".assistant").nth(2)
            expect(reply).not_to_contain_text("Waiting")
            expect(reading(page, "Queue")).to_have_text("1 running 0 waiting")
            address.target = None

        expect(page.get_by_role("status")).to_contain_text("no answer")
        expect(reply).to_contain_text("cut short. The connection to the server was lost.")
        expect(reply).not_to_contain_text("stopped")
        expect(page.locator("figure b")).to_have_text(["\N{EN DASH}"] * 8)
        expect(page.locator("#charts")).not_to_contain_text("peak")
        expect(page.locator("#model")).to_be_empty()
        page.keyboard.type("Anyone there?\n")
        expect(page.get_by_role("alert")).to_have_text("No answer from the server.")
        assert strokes(page, "Queue") == 1

        with serve(tiny, "--served-model-name", "new") as server:
            address.target = server.port
            expect(page.get_by_role("status")).to_contain_text("serving")
            expect(page.locator("#model")).to_contain_text("new")
            expect(page.get_by_role("alert")).to_have_count(0)
            expect(reading(page, "Output throughput")).to_have_text("0 tokens/s")
            for title in ("hit rate", "first token", "between tokens"):
                expect(reading(page, title)).to_have_text("\N{EN DASH}")
            assert strokes(page, "Queue") == strokes(page, "Output throughput") == 2
            expect(page.get_by_label("Message")).to_have_value("Anyone there?")


def test_a_server_replaced_between_two_polls_is_noticed(page, server, scripted):
    behind = [server]

    def forward(route):
        path = route.request.url.removeprefix(server.url)
        route.fulfill(body=behind[0].http.get(path).text)

    page.route(re.compile("/metrics|/v1/models"), forward)
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("512 tokens")
    behind[0] = scripted
    expect(page.locator("#model")).to_contain_text("8,192 tokens")
    assert strokes(page, "Queue") == 2


def test_a_lone_prefill_is_running_and_its_tokens_are_counted(page, tiny, tmp_path):
    with (
        serve_faulty(tiny, tmp_path, "--kv-cache-memory-bytes", "200000000") as server,
        server.faults.held(),
        send_without_reading(server, prompt=[1] * 100),
    ):
        page.goto(server.url)
        expect(reading(page, "Queue")).to_have_text("1 running 0 waiting")
        expect(reading(page, "Cache in use")).to_have_text("112 tokens <0.1%")


def test_a_worker_that_is_down_is_not_called_serving(page, tiny, tmp_path):
    with serve_faulty(tiny, tmp_path) as server:
        page.goto(server.url)
        server.faults.at_start(actions.wait_until_cleared)
        os.kill(worker_pids(server.process.pid)[0], signal.SIGKILL)
        expect(page.get_by_role("status")).to_contain_text("the worker is down")
        server.faults.clear()
        expect(page.get_by_role("status")).to_contain_text("serving")

        server.faults.on_step(actions.kill, when=conditions.decoding)
        settle(page, temperature=0, max_tokens=100)
        reply = say(page, "Hello")
        expect(reply).to_contain_text("cut short. This request crashed the model's worker")
        expect(reply).not_to_contain_text("stopped")
