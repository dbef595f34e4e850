"""Opens the parts of a model that the front owns."""

from msgspec.structs import replace

from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.media.processor import Vision
from stoker.text.chat.template import ChatTemplate
from stoker.text.formats import Formats
from stoker.tokenizer.tokenizer import Tokenizer


def open_text(files: ModelFiles, settings: Settings) -> tuple[Tokenizer, Vision, ChatTemplate]:
    """Refuses a broken file, a broken template and an unknown parser."""
    tokenizer = Tokenizer(files.tokenizer_folder)
    vision = Vision(files, tokenizer, settings)
    return tokenizer, vision, ChatTemplate(files.tokenizer_folder, tokenizer, vision, settings)


def check_text_settings(files: ModelFiles, settings: Settings) -> None:
    """What `open_text` would refuse in the settings, for a config that has no tokenizer with it."""
    tokenizer = Tokenizer(None)
    vision = Vision(files, tokenizer, replace(settings, language_model_only=True))
    if settings.chat_template is None:
        Formats(settings, "")
    else:
        ChatTemplate(files.folder, tokenizer, vision, settings)
