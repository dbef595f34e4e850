"""The page at `/`. All but the first test drive a headless Chromium."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from support.checkpoints.tiny import write_hybrid
from support.files import ROOT, SMOL, downloaded
from support.http.browser import reading, say, settle, steer
from support.http.server import serve
from support.processes import children, wait_for


def test_the_page_is_one_document_whose_polls_stay_out_of_the_log(server):
    reply = server.http.get("/")
    assert reply.headers["content-security-policy"].startswith("default-src 'none'")
    assert not re.search(r"<script[^>]* src|https?://(?!www.w3.org/2000/svg)[\w\[]", reply.text)
    for path in ("/before-the-polls", "/metrics?page", "/metrics?other", "/after-the-polls"):
        server.http.get(path)
    wait_for(lambda: "/after-the-polls" in server.log)
    assert server.log.partition("/before-the-polls")[2].count("GET /metrics") == 1


@pytest.mark.full
def test_a_real_model_answers_and_the_charts_move(page):
    with serve(downloaded(SMOL), "--api-key", "secret", "--root-path", "/llm") as server:
        page.goto(server.url + "/llm")
        for key, outcome in (("wrong", "does not know that key"), ("secret", "tokens of context")):
            expect(page.get_by_label("API key")).to_be_focused()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("body")).to_contain_text(outcome)
        expect(reading(page, "Output throughput")).to_have_text("0 tokens/s")
        settle(page, temperature=0, max_tokens=400)
        expect(say(page, "What is the capital of France?")).to_contain_text("Paris")
        expect(say(page, "And of Italy?")).to_contain_text(
            re.compile("Rome.*tokens cached", re.DOTALL)
        )

        page.keyboard.type("Now write a very long story.\n")
        expect(reading(page, "Queue")).to_have_text("1 running 0 waiting")
        for title in ("Output throughput", "first token", "between tokens", "hit rate"):
            expect(reading(page, title)).to_contain_text(re.compile("[1-9]"))
        expect(page.locator(".assistant").last).not_to_contain_text("Waiting")
        page.keyboard.press("Escape")
        expect(page.locator(".assistant").last).to_contain_text("stopped")
        expect(reading(page, "Queue")).to_have_text("0 running 0 waiting")
        path = page.locator("figure", has_text="Output throughput").locator("path")
        assert len(set(path.get_attribute("d").replace("L", " ").split()[1::2])) > 1

        expect(reading(page, "restarts")).to_have_text("0")
        os.kill(children(server.process.pid)[0], signal.SIGKILL)
        expect(reading(page, "restarts")).to_have_text("1")
    expect(page.get_by_role("status")).to_contain_text("no answer")


@pytest.mark.full
def test_markup_in_a_reply_is_only_text(page, scripted):
    steer(page, scripted, "markup")
    settle(page, tools='{"type": "function", "function": {"name": "weather"}}')
    reply = say(page, "<img src=x onerror=alert(4)>")
    for shown, part in zip(
        (".reasoning", ".answer", ".call"),
        ("alert(1)", "<script>alert(2)</script>", "alert(3)"),
        strict=True,
    ):
        expect(reply.locator(shown)).to_contain_text(part)
    assert page.locator("#log").locator("script, img, svg").count() == 0


@pytest.mark.full
def test_reasoning_calls_and_their_results_on_a_narrow_screen(page, scripted):
    page.set_viewport_size({"width": 320, "height": 640})
    bodies = steer(page, scripted, "calls")
    settle(page, tools="[")
    page.keyboard.type("Weather?\n")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    expect(page.get_by_label("Message")).to_have_value("Weather?")
    page.get_by_text("Settings", exact=True).click()  # The mistake opened them.
    tools = [{"type": "function", "function": {"name": name}} for name in ("weather", "now")]
    settle(page, tools=json.dumps(tools), system="Be brief.", top_p=0.5, seed=7)
    reply = say(page, "x" * 200)
    expect(reply.locator(".reasoning")).to_contain_text("Two tools.")
    expect(reply.locator(".call")).to_have_text(['weather {"city": "Oslo", "days": 3}', "now {}"])
    page.keyboard.type("Rain")
    page.keyboard.press("Tab")
    page.keyboard.type("Noon\n")
    expect(page.locator(".assistant").nth(1).locator(".call")).to_have_count(2)
    system, _, called, *results = bodies[-1]["messages"]
    assert (system["content"], bodies[-1]["top_p"], bodies[-1]["seed"]) == ("Be brief.", 0.5, 7)
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (call["id"], text)
        for call, text in zip(called["tool_calls"], ["Rain", "Noon"], strict=True)
    ]
    page.get_by_text("Settings", exact=True).click()
    for part in ("html", "#log", "#chat"):
        assert page.locator(part).evaluate("each => each.scrollWidth <= each.clientWidth")


@pytest.mark.full
def test_a_mistake_is_named_and_nothing_is_sent(page, scripted):
    bodies, alert = steer(page, scripted, "plain"), page.get_by_role("alert")
    expect(page.locator("#model")).to_contain_text("tokens of context")
    page.set_input_files("#files", {"name": "a.pdf", "mimeType": "application/pdf", "buffer": b"%"})
    expect(alert).to_have_text("a.pdf is not an image.")
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Max tokens").press_sequentially("1e")
    page.get_by_label("Message").press_sequentially("Hello\n")
    expect(alert.last).to_have_text("Max tokens must be a whole number, 1 or more.")
    page.get_by_label("Max tokens").fill("1")
    page.route("**/v1/chat/completions", lambda route: route.abort())
    page.get_by_label("Message").press("Enter")
    expect(alert).to_contain_text("No answer from the server")
    assert not bodies


@pytest.mark.full
def test_an_image_reaches_the_model(page, tmp_path):
    write_hybrid(tmp_path, "tiny-glm5-next")
    with serve(tmp_path) as server:
        page.goto(server.url)
        settle(page, max_tokens=3)
        say(page, "a")
        plain = server.metric("prompt_tokens_total")
        page.get_by_role("button", name="New chat").click()
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add image").press("Enter")
        chooser.value.set_files(ROOT / "tests/vectors/cat.jpg")
        expect(page.get_by_alt_text("Image 1")).to_be_visible()
        page.get_by_label("Message").focus()
        say(page, "a")
        assert page.get_by_alt_text("Your image").evaluate("image => image.naturalWidth") > 0
        assert server.metric("prompt_tokens_total") > 2 * plain + 4
