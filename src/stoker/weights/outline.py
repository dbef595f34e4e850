"""All that can be known of a model without downloading its weights."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.contract.errors import StartupError, brief
from stoker.contract.files import read_json, user_path
from stoker.contract.settings import Settings, merged
from stoker.weights import hub
from stoker.weights.checkpoint import StoredTensor, read_headers
from stoker.weights.formats import Stored

_PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]


class Outline(NamedTuple):
    folder: Path  # with config.json, overrides applied
    config: dict[str, Any]
    stored: Stored | None
    why_not: str  # if there are safetensors files whose headers could not be read


class _RemoteTensor(StoredTensor):
    def equals(self, other: StoredTensor) -> bool:
        """Asked only of a tied table and head, which nearly always are."""
        return (self.dtype, self.shape) == (other.dtype, other.shape)


@contextlib.contextmanager
def outline(settings: Settings) -> Iterator[Outline]:
    """The model is a Hub id, a folder, or a config file under any name."""
    path, stored, why_not = _find(settings)
    config = merged(read_json(path), settings.hf_overrides)
    with tempfile.TemporaryDirectory(prefix="stoker-plan-") as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        for file in _PROCESSOR_FILES if path.name == "config.json" else ():
            (folder / file).symlink_to(path.absolute().with_name(file))
        try:
            yield Outline(folder, config, stored, why_not)
        except StartupError as error:  # it must name the user's files, not the copies
            message = str(error).replace(f"{folder}/config.json", str(path))
            raise StartupError(message.replace(name, str(path.parent))) from None


def _find(settings: Settings) -> tuple[Path, Stored | None, str]:
    path, where = user_path(settings.model), (settings.revision, settings.download_dir)
    if path.suffix.lower() == ".json" and path.name != "config.json":
        return path, None, ""
    folder = path.parent if path.name == "config.json" else hub.local(settings.model)
    is_remote = folder is None
    if folder := folder or hub.cached(settings.model, *where):
        try:
            return folder / "config.json", read_headers(folder), ""
        except StartupError as error:
            if not is_remote:
                has_any = any(folder.glob("*.safetensors"))
                return folder / "config.json", None, str(error) if has_any else ""
    folder = hub.download(settings.model, ["config.json", *_PROCESSOR_FILES], *where)
    try:
        return folder / "config.json", _remote_headers(settings.model, folder.name), ""
    except Exception as error:  # the library lets its HTTP client's many errors through
        return folder / "config.json", None, f"the Hub gave no headers: {brief(str(error), 100)}"


def _remote_headers(model: str, commit: str) -> Stored:
    """Range requests fetch only the start of each file."""
    from huggingface_hub import get_safetensors_metadata

    files = get_safetensors_metadata(model, revision=commit, timeout=30).files_metadata
    return {
        name: _RemoteTensor(Path(file), 0, end - begin, tensor.dtype, tuple(tensor.shape))
        for file, header in files.items()
        for name, tensor in header.tensors.items()
        for begin, end in [tensor.data_offsets]
    }
