"""The checks that the front makes as it starts, for commands that start no engine."""

from stoker.contract.model_files import CONFIG_FILE, TOKENIZER_FILE, ModelFiles
from stoker.contract.settings import Settings
from stoker.engine.prepare.defaults import end_tokens, sampling_defaults
from stoker.models.resolve import check_has_tokenizer
from stoker.text.loading import check_text_settings, open_text


def check_front(files: ModelFiles, settings: Settings) -> None:
    """A config alone has no tokenizer to check, unless `--tokenizer` names one."""
    sampling_defaults(files, settings)
    end_tokens(files)
    if files.tokenizer_location or not _is_config_alone(files):
        check_has_tokenizer(files)
        open_text(files, settings)
    else:
        check_text_settings(files, settings)


def _is_config_alone(files: ModelFiles) -> bool:
    """A file under another name is, and so is a folder with neither weights nor a tokenizer."""
    if files.config_name != CONFIG_FILE:
        return True
    has_more = (files.folder / TOKENIZER_FILE).exists() or any(files.folder.glob("*.safetensors"))
    return files.commit is None and not has_more
