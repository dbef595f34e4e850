"""The checks that the front makes as it starts, for commands that start no engine."""

from stoker.contract.model_files import CONFIG_FILE, ModelFiles, find_tokenizer_file
from stoker.contract.settings import Settings
from stoker.engine.prepare.defaults import end_tokens, sampling_defaults
from stoker.models.resolve import check_has_tokenizer
from stoker.text.loading import check_text_settings, open_text
from stoker.tokenizer.tokenizer import Tokenizer


def check_front(files: ModelFiles, settings: Settings) -> None:
    """Raises the `StartupError` that a server's front would raise for this model, if any."""
    sampling_defaults(files, settings)
    end_tokens(files, Tokenizer(None))
    # A config by itself has no tokenizer to check, unless `--tokenizer` names one.
    if files.tokenizer_location or not _is_config_only(files):
        check_has_tokenizer(files)
        open_text(files, settings)
    else:
        check_text_settings(files, settings)


def _is_config_only(files: ModelFiles) -> bool:
    """Returns whether the model is a lone config file, or a local folder with little else."""
    if files.gguf_path:  # Of one on the Hub, only the header has been read.
        return not files.gguf_path.exists()
    if files.config_name != CONFIG_FILE:
        return True
    has_tokenizer = find_tokenizer_file(files.folder) is not None
    has_weights = any(files.folder.glob("*.safetensors"))
    return files.commit is None and not has_tokenizer and not has_weights
