"""Opens the parts of a model that the front owns."""

from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.text.template import ChatTemplate
from stoker.text.tokenizer import Tokenizer
from stoker.text.vision import Vision


def open_text(files: ModelFiles, settings: Settings) -> tuple[Tokenizer, Vision, ChatTemplate]:
    """Refuses a broken file, a broken template and an unknown parser."""
    tokenizer = Tokenizer(files.tokenizer_folder)
    vision = Vision(files, tokenizer, settings)
    return tokenizer, vision, ChatTemplate(files.tokenizer_folder, tokenizer, vision, settings)
