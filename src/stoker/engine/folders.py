"""Where the model's files and the tokenizer's are, once they are downloaded and overridden."""

import json
import tempfile
from pathlib import Path
from typing import Any

from stoker.contract.errors import StartupError
from stoker.contract.files import read_json
from stoker.contract.settings import Settings, merged
from stoker.models.config import read_config
from stoker.weights.hub import locate, locate_tokenizer


class Folders:
    """With `hf_overrides`, `model` is a temporary folder: a new config.json, and links."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        tokenizer = settings.tokenizer and locate_tokenizer(
            settings.tokenizer, settings.tokenizer_revision, settings.download_dir
        )

        def check(folder: Path) -> None:
            read_config(self._overridden(folder), settings.max_model_len)
            if not ((tokenizer or folder) / "tokenizer.json").exists():
                raise StartupError(
                    f"{tokenizer or folder} has no tokenizer.json, which is the only tokenizer "
                    "format read"
                )

        where, real = (settings.revision, settings.download_dir), settings.load_format != "dummy"
        original = locate(settings.model, check, *where, weights=real)
        self.model = self._overridden(original)
        self.tokenizer = tokenizer or original
        if (draft := settings.speculation) and draft.method == "draft_model":
            try:
                locate(draft.model, self._check_draft, draft.revision, settings.download_dir)
            except StartupError as error:
                raise StartupError(f"--speculative-config draft_model: {error}") from None

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()

    def _check_draft(self, folder: Path) -> None:
        """Its context may be shorter than the model's: past that, it only guesses worse."""
        own, size = (read_config(each, max_model_len=1).vocab_size for each in (folder, self.model))
        if own != size:
            raise StartupError(f"its vocabulary has {own} tokens, but the model's has {size}")
        paths = [each / "tokenizer.json" for each in (folder, self.tokenizer)]
        if paths[0].exists() and _vocabulary(paths[0]) != _vocabulary(paths[1]):
            raise StartupError(f"the vocabulary in {paths[0]} is not the model's")

    def _overridden(self, folder: Path) -> Path:
        if not (overrides := self._settings.hf_overrides):
            return folder
        config: Any = merged(read_json(folder / "config.json"), overrides)
        self.close()
        self._temporary = tempfile.TemporaryDirectory(prefix="stoker-hf-overrides-")
        copy = Path(self._temporary.name)
        for path in folder.absolute().iterdir():
            if path.name != "config.json":
                (copy / path.name).symlink_to(path)
        (copy / "config.json").write_text(json.dumps(config))
        return copy


def _vocabulary(path: Path) -> Any:
    """Without the added tokens, which fine-tunes of one model often rename."""
    model = read_json(path).get("model")
    return model.get("vocab") if isinstance(model, dict) else None
