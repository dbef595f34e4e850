"""The page of a model that cannot chat."""

from playwright.sync_api import expect


def test_a_note_takes_the_place_of_the_message_box(page, embedder):
    page.goto(embedder.url)
    expect(page.locator("#no-chat")).to_contain_text("/v1/embeddings")
    expect(page.get_by_label("Message")).to_be_hidden()
    expect(page.locator("figure", has_text="Prompts taken in")).to_be_visible()
