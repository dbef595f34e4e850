"""Where the model's files and the tokenizer's are, once they are downloaded and overridden."""

import json
import tempfile
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from stoker.contract.errors import StartupError
from stoker.contract.files import read_json, user_path
from stoker.contract.settings import Settings, merged
from stoker.contract.speculation import Speculation
from stoker.models.config import check_draft, read_config
from stoker.models.config.common import ModelConfig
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
            config = read_config(self._overridden(folder), settings.max_model_len)
            if not ((tokenizer or folder) / "tokenizer.json").exists():
                raise StartupError(
                    f"{tokenizer or folder} has no tokenizer.json, which is the only tokenizer "
                    "format read"
                )
            if (draft := settings.speculation) and draft.method == "draft_model":
                self._fetch_draft(draft, config, tokenizer or folder)

        where, real = (settings.revision, settings.download_dir), settings.load_format != "dummy"
        original = locate(settings.model, check, *where, weights=real)
        self.model = self._overridden(original)
        self.tokenizer = tokenizer or original

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()

    def _fetch_draft(self, draft: Speculation, model: ModelConfig, tokenizer: Path) -> None:
        def check(folder: Path) -> None:
            check_draft(read_config(folder, max_model_len=1), model)
            own = folder / "tokenizer.json"
            if own.exists() and _vocabulary(own) != _vocabulary(tokenizer / "tokenizer.json"):
                raise StartupError(f"the vocabulary in {own} is not the model's")

        try:
            locate(draft.model, check, draft.revision, self._settings.download_dir)
        except StartupError as error:
            raise StartupError(f"--speculative-config draft_model: {error}") from None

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


def anchored(settings: Settings) -> Settings:
    """With absolute paths for what a worker finds itself. It may start in another folder: on a
    cluster's node, or after the program has changed its own."""
    if cache := settings.download_dir:
        settings = replace(settings, download_dir=str(user_path(cache).absolute()))
    if (draft := settings.speculation) and draft.model and user_path(draft.model).is_dir():
        config = asdict(draft) | {"model": str(user_path(draft.model).absolute())}
        settings = replace(settings, speculative_config=config)
    return settings


def _vocabulary(path: Path) -> Any:
    """Without the added tokens, which fine-tunes of one model often rename."""
    model = read_json(path).get("model")
    return model.get("vocab") if isinstance(model, dict) else None
