"""Replies are shown as Markdown, which loses no text, runs nothing and loads nothing."""

import hashlib
import re
from importlib.resources import files

import pytest
from playwright.sync_api import expect

from support.http.browser import recite, say, watched_page


def answer(page, server, text):
    recite(page, text)
    page.goto(server.url)
    return say(page, "Hello").locator(".answer")


def test_the_library_is_the_build_that_its_notice_names():
    vendor = files("stoker.api.playground") / "vendor"
    library = (vendor / "markdown-it.umd.min.js").read_bytes()
    assert hashlib.sha256(library).hexdigest() in (vendor / "NOTICE.txt").read_text("utf-8")
    assert not re.search(rb"(?i)</?script", library)  # It is sent inside a script element.


def test_headings_emphasis_lists_and_tables(page, server):
    text = "## Title\n**bold** `code`\n\n1. one\n   - inner\n\n| a | b |\n|---|--:|\n| 1 | 2 |"
    shown = answer(page, server, text)
    parts = {"h2": "Title", "strong": "bold", "code": "code", "ol ul li": "inner", "td.right": "2"}
    for selector, content in parts.items():
        expect(shown.locator(selector)).to_have_text(content)
    expect(shown.locator("td").last).to_have_css("text-align", "right")


FENCES = {
    "nested": ("````md\n```py\nx\n```\n````", "```py\nx\n```"),
    "in a list": ("1. Run:\n   ```sh\n   if a:\n     b\n   ```", "if a:\n  b"),
    "in a list, by four": ("1. Run:\n    ```sh\n    a\n\n    b\n    ```", "a\n\nb"),
    "in a list, too deep": ("- Run:\n        ```sh\n        a\n          b\n        ```", "a\n  b"),
    "indented": ("Run:\n\n    ```sh\n    a\n      b\n    ```", "a\n  b"),
    "indented under text": ("Run:\n    ```sh\n    a\n\n    b\n    ```", "a\n\nb"),
    "indented by a tab": ("Run:\n\t```sh\n\ta\n\t\tb\n\t```", "a\n\tb"),
    "in a quotation": ("> ```\n> a\n> ```", "a"),
    "with tildes": ("~~~\na\n~~~", "a"),
}


@pytest.fixture(scope="module")
def chat(browser, server):
    """One conversation for many replies, since opening a page takes longer than a reply does."""
    with watched_page(browser) as page:
        page.goto(server.url)
        yield page


@pytest.mark.parametrize("name", FENCES)
def test_a_fence_holds_exactly_its_code(chat, name):
    text, code = FENCES[name]
    recite(chat, text + "\n\nAfter")
    shown = say(chat, "Hello").locator(".answer")
    assert shown.locator("pre").all_text_contents() == [code]
    expect(shown.locator("> p").last).to_have_text("After")


def test_no_line_is_deleted(page, server):
    text = "```ls -l``` lists\n\n[1]: source\n\n```print(1) is the start\nx\n``` is no end\nlast"
    shown = answer(page, server, text)
    for words in ("ls -l lists", "[1]: source", "print(1) is the start", "is no end", "last"):
        expect(shown).to_contain_text(words)


def test_copy_takes_a_blocks_code_or_the_whole_reply(page, server):
    text = "**Run**:\n```sh\necho '<a>'\n  done\n```"
    shown, message = answer(page, server, text), page.get_by_label("Message")
    whole = page.get_by_label("Copy the reply")
    for button, copied in ((shown.get_by_role("button"), "echo '<a>'\n  done"), (whole, text)):
        button.click()
        message.clear()
        message.press("ControlOrMeta+v")
        expect(message).to_have_value(copied)


def test_a_reply_runs_nothing_and_loads_nothing(page, server):
    lines = [
        "<script>alert(1)</script> <img src=x onerror=alert(2)> <iframe src=/health></iframe>",
        "[a](javascript:alert(3)) [b](JaVa&#83;cript:alert(4)) <javascript:alert(5)>",
        "[c](data:text/html,x) ![d](data:image/png;base64,AAAA) [e](/v1/models)",
        f'![<b>f</b>]({server.url}/version) [g]({server.url}/load "\\" onclick=\\"alert(6)")',
        '```"><img src=x onerror=alert(7)>\n</code><img src=x>\n```',
    ]
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    shown = answer(page, server, "\n\n".join(lines))
    expect(shown).to_contain_text(lines[0])
    expect(shown.locator("script, img, iframe, b, [onclick]")).to_have_count(0)
    links = shown.locator("a").evaluate_all("links => links.map(a => [a.href, a.rel])")
    assert links == [[server.url + path, "noopener noreferrer"] for path in ("/version", "/load")]
    assert not [url for url in asked if url.endswith(("/version", "/health", "/x"))]


def test_wide_code_and_tables_scroll_by_themselves_on_a_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    answer(page, server, f"```\n{'x' * 200}\n```\n{'| column ' * 20}|\n{'|---' * 20}|")
    for part in ("html", "#log", "#chat"):
        assert page.locator(part).evaluate("each => each.scrollWidth <= each.clientWidth")
