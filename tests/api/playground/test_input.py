"""The page loses nothing that was typed, and says in plain words what is wrong with it."""

import json
import re

import pytest
from playwright.sync_api import expect

from support.faults import actions, conditions
from support.files import ROOT
from support.http.browser import hold_chats, recite, say, settle, steer
from support.http.server import serve

pytestmark = pytest.mark.full


@pytest.fixture
def faults(page, faulty_server):
    """Opens the page on a server whose steps can be held up."""
    page.goto(faulty_server.url)
    settle(page, temperature=0, max_tokens=20)
    yield faulty_server.faults
    faulty_server.faults.clear()


def double_click(page, name):
    """The halves are far enough apart for the page to react to the first."""
    page.get_by_role("button", name=name, exact=True).dblclick(delay=100)


def test_a_double_click_neither_cancels_a_message_nor_sends_a_draft(page, faults):
    message = page.get_by_label("Message")
    faults.on_step(actions.wait_until_cleared, when=conditions.decoding)
    message.fill("First")
    double_click(page, "Send")
    expect(page.locator(".assistant")).not_to_contain_text("Waiting")
    expect(page.get_by_role("button", name="Stop")).to_be_enabled()
    expect(message).to_be_empty()

    message.fill("A draft")
    double_click(page, "Stop")
    expect(page.locator(".assistant")).to_contain_text("stopped")
    expect(page.locator(".user")).to_have_text(["First"])
    expect(message).to_have_value("A draft")


@pytest.mark.parametrize("ending", ["stop", "reload"])
def test_a_question_with_no_reply_yet_comes_back_beside_the_draft(page, faults, ending):
    with faults.held():
        page.keyboard.type("The question\nA draft")
        expect(page.locator(".assistant")).to_contain_text("Waiting")
        if ending == "stop":
            page.keyboard.press("Escape")
        else:
            page.reload()
        expect(page.get_by_label("Message")).to_have_value("The question\n\nA draft")
        expect(page.locator("article")).to_have_count(0)


def test_a_reload_in_mid_reply_keeps_the_question_and_says_what_happened(page, faults):
    faults.on_step(actions.wait_until_cleared, when=conditions.decoding)
    page.keyboard.type("Hello\n")
    expect(page.locator(".assistant")).not_to_contain_text("Waiting")
    page.reload()
    expect(page.locator(".user")).to_have_text("Hello")
    expect(page.locator(".assistant")).to_contain_text(re.compile("1 token .* cut short"))


def test_a_reload_keeps_the_chat_its_settings_and_all_that_is_unsent(page, scripted):
    bodies = steer(page, scripted, "calls")
    tools = json.dumps([{"type": "function", "function": {"name": n}} for n in ("weather", "now")])
    settle(page, tools=tools, system="Be brief.", seed=7)
    say(page, "Weather?")
    page.get_by_label("Result of weather").fill("Rain")
    page.get_by_label("Message").fill("A draft")
    page.set_input_files("#files", ROOT / "tests/vectors/cat.jpg")
    expect(page.get_by_alt_text("Image 1")).to_be_visible()
    shown = page.locator("#log").inner_text()

    page.reload()
    expect(page.locator("#log")).to_have_text(shown, use_inner_text=True)
    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.get_by_alt_text("Image 1")).to_be_visible()
    page.get_by_role("button", name="Send results").click()
    expect(page.locator(".call")).to_have_count(4)
    sent = bodies[-1]
    assert (sent["seed"], sent["tools"]) == (7, json.loads(tools))
    contents = [message["content"].strip() for message in sent["messages"]]
    assert contents == ["Be brief.", "Weather?", "Looking.", "Rain", ""]

    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("[name=seed]")).to_have_value("7")
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.full
def test_images_too_large_to_keep_do_not_cost_the_text(page, server):
    recite(page, "A cat.")
    page.goto(server.url)
    large = {"name": "a.png", "mimeType": "image/png", "buffer": bytes(8 << 20)}
    page.set_input_files("#files", large)
    expect(page.get_by_role("alert")).to_contain_text("A reload will keep only the text.")
    say(page, "What is this?")
    page.reload()
    expect(page.locator("article")).to_contain_text(["What is this?", "A cat."])


@pytest.mark.full
@pytest.mark.parametrize("saved", ['{"version": 2, "turns": 5}', "{"])
def test_a_saved_chat_that_the_page_cannot_read_is_passed_over(page, server, saved):
    page.add_init_script(f"sessionStorage.setItem('stoker-chat', {json.dumps(saved)})")
    recite(page, "Hello.")
    page.goto(server.url)
    expect(say(page, "Hello")).to_contain_text("Hello.")


def test_any_wrong_key_gets_the_wrong_key_message_beside_the_box(page, tiny):
    with serve(tiny, "--api-key", "clé") as server:
        page.goto(server.url)
        box = page.get_by_label("API key")
        for wrong in ("\N{LEFT DOUBLE QUOTATION MARK}clé", "🔑", "a\x01b", "cle"):
            box.fill(wrong)
            box.press("Enter")
            expect(box).to_have_accessible_description("The server does not know that key.")
            page.reload()
            expect(box).to_be_focused()
            expect(box).to_have_accessible_description("")
        box.fill("clé")
        box.press("Enter")
        expect(box).to_be_hidden()
        page.reload()
        expect(page.locator("#model")).to_contain_text("tokens of context")


def test_a_wrong_setting_gets_plain_words_at_its_field(page, scripted):
    bodies = steer(page, scripted, "plain")
    mistakes = {
        "Max tokens": (["0", "1.5", "-5", "ten", "1e30"], "a whole number, 1 or more."),
        "Temperature": (["-1"], "a number from 0 to 1,000,000."),
        "Top p": (["0", "1.1"], "a number above 0 and at most 1."),
        "Top k": (["2.5"], "a whole number, or 0 for no limit."),
        "Seed": (["0.5", "9" * 20], "a whole number of up to 15 digits."),
    }
    message = page.get_by_label("Message")
    message.fill("Hello")
    page.get_by_text("Settings", exact=True).click()
    for label, (values, rule) in mistakes.items():
        field = page.get_by_label(label)
        for value in values:
            field.fill(value)
            page.get_by_text("Settings", exact=True).click()
            message.press("Enter")
            expect(field).to_be_focused()
            expect(field).to_have_accessible_description(f"{label} must be {rule}")
        field.fill("1")
        expect(field).to_have_accessible_description("")
    assert not bodies
    expect(message).to_have_value("Hello")


def test_a_setting_that_only_the_server_can_judge_is_also_blamed_at_its_field(page, scripted):
    page.goto(scripted.url)
    settle(page, tools='{"type": "function", "function": {"name": "<"}}')
    page.keyboard.type("Hello\n")
    expect(page.get_by_label("Tools")).to_have_accessible_description(re.compile("name"))
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_the_log_follows_when_settings_open_but_not_once_the_reader_scrolls_back(page, server):
    at_end = "log => log.scrollHeight - log.scrollTop - log.clientHeight < 2"
    log = page.locator("#log")
    recite(page, "A line\n\n" * 60)
    page.goto(server.url)
    say(page, "One")
    next_held = hold_chats(page)

    def ask(meanwhile):
        page.get_by_label("Message").fill("More")
        page.keyboard.press("Enter")
        request = next_held()
        meanwhile()
        request.fallback()
        expect(page.locator(".assistant").last).to_contain_text("tokens")

    ask(page.get_by_text("Settings", exact=True).click)
    assert log.evaluate(at_end)
    ask(lambda: log.evaluate("log => { log.scrollTop = 100 }"))
    assert log.evaluate("log => log.scrollTop") == 100
