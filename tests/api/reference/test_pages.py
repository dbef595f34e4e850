"""/docs and /redoc in a browser: they can be read anywhere, and each form shows one reply."""

import json
import re
from functools import partial

import pytest
from playwright.sync_api import expect

from support.faults import actions, conditions
from support.http.browser import hold_chats
from support.processes import wait_for

pytestmark = pytest.mark.full


def unfold(page, route):
    """Opens a route's section of /docs, and returns it."""
    section = page.locator("details", has=page.locator(f"summary code:text-is('{route}')"))
    section.locator("summary").click()
    return section


def send(section, **body):
    section.get_by_label("Body").fill(json.dumps(body))
    section.get_by_role("button", name="Send").click()


def brightness(page, style):
    colour = page.locator("body").evaluate(f"body => getComputedStyle(body).{style}")
    red, green, blue = map(int, re.fullmatch(r"rgb\((\d+), (\d+), (\d+)\)", colour).groups())
    return (red + green + blue) / 3


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_a_page_follows_dark_mode_and_fits_a_phone(browser, server, path):
    # Only a mobile browser lays a page without a viewport out 980 pixels wide.
    with browser.new_context(viewport={"width": 320, "height": 640}, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(server.url + path)
        assert brightness(page, "backgroundColor") > 200 > 60 > brightness(page, "color")
        page.emulate_media(color_scheme="dark")
        assert brightness(page, "color") > 200 > 60 > brightness(page, "backgroundColor")
        page.locator("details").evaluate_all("all => all.forEach(each => { each.open = true })")
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_reader_finds_descriptions_message_shapes_and_reply_fields(page, server):
    page.goto(server.url + "/redoc")
    chat = page.locator("#POST-v1-chat-completions")
    expect(chat).to_contain_text("Divides the logits, and 0 is greedy.")
    for name, field in (("ToolMessage", "tool_call_id"), ("ChatChoice", "finish_reason")):
        chat.get_by_role("link", name=name, exact=True).click()
        expect(page.locator(":target").get_by_text(field, exact=True)).to_be_in_viewport()
    dead = "links => links.map(a => a.hash).filter(hash => !document.querySelector(hash))"
    assert page.locator("a[href^='#']").evaluate_all(dead) == []


def test_a_form_waits_and_then_shows_only_its_latest_reply_indented(page, server):
    page.goto(server.url + "/docs")
    chat, next_held = unfold(page, "POST /v1/chat/completions"), hold_chats(page)
    talk = [{"role": "user", "content": "Hello"}]
    send(chat, messages=talk, max_tokens=2, request_id="first")
    next_held()
    expect(chat.get_by_role("status")).to_have_text("Waiting for the reply…")

    with page.expect_event("requestfailed"):
        send(chat, messages=talk, max_tokens=2, request_id="second")
    next_held().continue_()
    expect(chat.get_by_role("status")).to_contain_text("200 OK, after")
    shown = chat.locator("pre").text_content()
    assert json.loads(shown)["id"] == "chatcmpl-second"
    assert '\n  "choices": [\n' in shown
    page.screenshot()  # It waits for a frame, by which a long reply would have been scrolled.
    assert chat.locator("pre").evaluate("box => box.scrollTop") == 0

    send(chat, messages=talk, top_p=2)
    next_held().continue_()
    expect(chat.get_by_role("status")).to_contain_text("400 Bad Request, after")
    assert json.loads(chat.locator("pre").text_content())["error"]["param"] == "top_p"


def test_a_stream_ends_when_the_next_is_sent_or_stop_is_pressed(page, faulty_server):
    page.goto(faulty_server.url + "/docs")
    form = unfold(page, "POST /v1/completions")
    endless = {"prompt": "a", "stream": True, "max_tokens": 30000, "ignore_eos": True}
    faulty_server.faults.on_step(partial(actions.sleep, seconds=0.05), when=conditions.decoding)
    try:
        for name in ("first", "second"):
            send(form, request_id=name, **endless)
            expect(form.locator("pre")).to_contain_text(re.compile(f"(cmpl-{name}.*){{3}}", re.S))
        assert "cmpl-first" not in form.locator("pre").text_content()
        form.get_by_role("button", name="Stop").click()
        expect(form.get_by_role("status")).to_have_text("Stopped.")
        wait_for(lambda: faulty_server.http.get("/load").json()["server_load"] == 0)
    finally:
        faulty_server.faults.clear()


def test_a_seed_is_shown_with_all_its_digits(page, server):
    page.goto(server.url + "/docs")
    form = unfold(page, "POST /v1/completions/render")
    send(form, prompt="a", seed=2**63 - 1)
    expect(form.locator("pre")).to_contain_text(f'"seed": {2**63 - 1},')
