"""Loads chat templates, and names the published ones that tests read from outside files."""

from stoker.contract.settings import Settings
from stoker.media.processor import ImageProcessor
from stoker.text.chat.template import ChatTemplate
from stoker.tokenizer.tokenizer import Tokenizer

FOLDER_VARIABLE = "STOKER_TEST_TEMPLATES"  # It names llama.cpp's folder models/templates.

# Each real template, the parsers that it shows, and what ends an assistant's turn in it.
PUBLISHED_TEMPLATES = {
    "glm-5.3-flash": ("glm47", "glm45", ""),
    "glm-4.7-flash": ("glm47", "glm45", ""),
    "qwen3": ("hermes", "qwen3", "<|im_end|>\n"),
    "qwen3-instruct-2507": ("hermes", None, "<|im_end|>\n"),
    "qwen3.5-think": ("qwen3_coder", "qwen3", "<|im_end|>\n"),
    "qwen3.5-nothink": ("qwen3_coder", "qwen3", "<|im_end|>\n"),
}


def template_of(folder, source=None, **settings):
    if source is not None:
        (folder / "chat_template.jinja").write_text(source)
    tokenizer, given = Tokenizer(folder), Settings(model="", **settings)
    return ChatTemplate(folder, tokenizer, ImageProcessor(folder, tokenizer, given), given)
