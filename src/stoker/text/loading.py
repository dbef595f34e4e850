"""Opens the parts of a model that the front owns: tokenizer, image processor and chat template."""

from msgspec.structs import replace

from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.media.processor import ImageProcessor
from stoker.text.chat.template import ChatTemplate
from stoker.text.format_selection import Formats
from stoker.tokenizer.tokenizer import Tokenizer


def open_text(
    files: ModelFiles, settings: Settings
) -> tuple[Tokenizer, ImageProcessor, ChatTemplate]:
    """Raises `StartupError` for a broken file, a broken template or an unknown parser."""
    tokenizer = Tokenizer(files.tokenizer_path)
    image_processor = ImageProcessor(files, tokenizer, settings)
    model_type = str(files.config.get("model_type"))
    template = ChatTemplate(
        files.tokenizer_path,
        tokenizer,
        image_processor,
        settings,
        model_type=model_type,
        fallback=_gguf_templates(files) if files.tokenizer_location else {},
    )
    return tokenizer, image_processor, template


def _gguf_templates(files: ModelFiles) -> dict[str, str]:
    if not files.gguf:
        return {}
    from stoker.tokenizer.gguf.load import read_templates
    from stoker.weights.gguf.container import Gguf

    return read_templates(Gguf(files.folder, files.gguf))


def check_text_settings(files: ModelFiles, settings: Settings) -> None:
    """Raises what `open_text` would for the settings, for a model that has only its config."""
    tokenizer = Tokenizer(None)
    image_processor = ImageProcessor(files, tokenizer, replace(settings, language_model_only=True))
    if settings.chat_template is None:
        Formats(settings, template="")
    else:
        ChatTemplate(files.folder, tokenizer, image_processor, settings)
