"""The parts of `models/resolve.py` that only a GGUF needs."""

from pathlib import Path

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import ROUNDINGS, Settings
from stoker.models.fields import Json
from stoker.models.gguf.registry import errors_name, find_family
from stoker.weights.gguf.container import Gguf, open_gguf
from stoker.weights.gguf.locate import HubOptions, NoGgufError, find_gguf, parse_name
from stoker.weights.hub import Snapshot, snapshot_at


def find_gguf_model(
    settings: Settings, cache: str | None, *, download: bool, is_guess: bool = False
) -> Snapshot:
    def check(gguf: Gguf) -> None:
        if settings.quantization not in ("auto", "gguf", *ROUNDINGS):
            raise StartupError(
                f"--quantization {settings.quantization} does not match the checkpoint, which is "
                "a GGUF; leave the flag out"
            )
        if settings.model_impl == "transformers":
            raise StartupError("--model-impl transformers serves no GGUF")
        with errors_name(gguf):
            find_family(gguf).config()

    options = HubOptions(settings.revision, cache, settings.hf_token, is_guess)
    snapshot = find_gguf(settings.model, options, download=download, check=check)
    assert snapshot.gguf
    check(Gguf(snapshot.folder, snapshot.gguf))
    return snapshot


def guess_gguf_model(settings: Settings, cache: str | None, *, download: bool) -> Snapshot | None:
    """Returns None unless the model turns out to have GGUF files, and no safetensors ones."""
    try:
        return find_gguf_model(settings, cache, download=download, is_guess=True)
    except NoGgufError:
        return None


def fetch_gguf(files: ModelFiles) -> Path:
    """Downloads the front's files to this node, and returns their folder."""
    assert files.commit
    repository, _ = parse_name(files.name)
    snapshot = snapshot_at(repository, files.commit, files.cache)
    snapshot.fetch(list(files.stamps))
    return snapshot.folder


def gguf_config(snapshot: Snapshot) -> Json:
    """Returns the config.json that the metadata stands for."""
    assert snapshot.gguf
    gguf = Gguf(snapshot.folder, snapshot.gguf)
    with errors_name(gguf):
        return find_family(gguf).config()


def without_quantisation(config: Json) -> Json:
    """A config from `--hf-config-path` may describe the checkpoint that the GGUF was made from."""
    return {
        name: without_quantisation(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in ("quantization_config", "compression_config")
    }


def ordinary_tokens(path: Path) -> list[str]:
    """Returns a file's vocabulary without its added tokens. Ordinary ones have the type 1."""
    gguf = open_gguf(path)
    with errors_name(gguf):
        tokens = gguf.get("tokenizer.ggml.tokens", list[str], [])
        types = gguf.get("tokenizer.ggml.token_type", list[int], [1] * len(tokens))
    return [token for token, kind in zip(tokens, types, strict=False) if kind == 1]
