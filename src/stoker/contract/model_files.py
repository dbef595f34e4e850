"""One reading of a model's files, which the front makes and every other process is sent.

`models/resolve.py` makes it. Nothing here touches the network or imports NumPy.
"""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.files import read_image_settings, read_json, read_text

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FOLDER = "additional_chat_templates"

# Hashing whole checkpoints would double the time of a start, so files are sampled.
SAMPLE_BYTES = 4096
SAMPLES_PER_CHECKPOINT = 256
FEWEST_SAMPLES_PER_FILE = 8


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """What tells one version of a file from another."""

    size: int
    digest: bytes  # of evenly spaced samples, the first and the last bytes among them
    modified_ns: int  # comparable only within one file system

    def has_same_content(self, other: "Stamp") -> bool:
        return (self.size, self.digest) == (other.size, other.digest)


class ModelFiles(msgspec.Struct, kw_only=True, dict=True):
    """A model at one commit, or a folder as it was when the server started.

    Paths are absolute, because a worker may start in another working directory.
    """

    name: str  # the Hub id or path that the user gave
    location: str  # the folder on this machine
    config_text: str  # JSON, with the overrides applied; MessagePack cannot hold every JSON value
    config_name: str = CONFIG_FILE  # `stoker plan` takes a lone config under any name
    image_settings_text: str | None = None  # JSON; None if they are still to be read
    commit: str | None = None  # None for a folder of the user's own
    cache: str | None = None  # --download-dir
    tokenizer_location: str | None = None  # None: the model's own folder
    shards: list[str] = []  # the safetensors files; empty if the weights were not asked for
    stamps: dict[str, Stamp] = {}  # of the shards and their index
    draft: "ModelFiles | None" = None

    @classmethod
    def of(cls, source: "Path | Self") -> Self:
        """A bare folder stands for its own small files, with no overrides."""
        if not isinstance(source, Path):
            return source
        config = json.dumps(read_json(source / CONFIG_FILE, optional=True))
        return cls(name=str(source), location=str(source.absolute()), config_text=config)

    @property
    def folder(self) -> Path:
        return Path(self.location)

    @property
    def tokenizer_folder(self) -> Path:
        """The folder with the tokenizer and the chat templates."""
        return Path(self.tokenizer_location or self.location)

    @property
    def config_path(self) -> Path:
        """The file that errors name. Read `config` instead, which has the overrides."""
        return self.folder / self.config_name

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self.config_text)
        return config

    def image_settings(self) -> dict[str, Any]:
        """The image processor's. The files beside a lone config belong to no model."""
        if self.image_settings_text is not None:
            return dict(json.loads(self.image_settings_text))
        return read_image_settings(self.folder) if self.config_name == CONFIG_FILE else {}

    def generation_config(self) -> dict[str, Any]:
        is_lone_config = self.config_name != CONFIG_FILE
        return {} if is_lone_config else read_json(self.folder / GENERATION_FILE, optional=True)

    def check_unchanged(self) -> None:
        """Refuses weights that may no longer be those that the server started with.

        The samples miss most small edits, so a new time of modification is enough.
        """
        for name, stamp in stamp_files(self.folder, list(self.stamps)).items():
            if stamp != self.stamps[name]:
                is_sure = not stamp.has_same_content(self.stamps[name])
                sign = "" if is_sure else " (by its time of modification)"
                raise StartupError(
                    f"{self.folder / name} has changed since the server started{sign}, and replies "
                    "cannot go on with other weights; start the server again"
                )
        if self.draft:
            self.draft.check_unchanged()


def stamp_files(folder: Path, names: list[str]) -> dict[str, Stamp]:
    samples = max(FEWEST_SAMPLES_PER_FILE, SAMPLES_PER_CHECKPOINT // max(1, len(names)))
    return {name: _stamp(folder / name, samples) for name in names}


def _stamp(path: Path, samples: int) -> Stamp:
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            last = max(0, status.st_size - SAMPLE_BYTES)
            for offset in sorted({last * index // (samples - 1) for index in range(samples)}):
                digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    except FileNotFoundError:
        raise StartupError(f"the safetensors file {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return Stamp(status.st_size, digest.digest(), status.st_mtime_ns)


def read_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """A tokenizer's chat templates by name, in transformers' order of loading.

    `.jinja` files replace the templates in JSON files. Where they include no default, transformers
    refuses a plain chat, and this takes the default from the JSON.
    """
    paths = {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        paths = {"default": default} | paths
    templates = {name: read_text(path) for name, path in paths.items()}
    if "default" in templates:
        return templates
    older = _templates_in_json(folder, tokenizer_config)
    if not templates:
        return older
    return {"default": older["default"]} | templates if "default" in older else templates


def _templates_in_json(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    stated = tokenizer_config.get("chat_template")
    if stated is None:
        stated = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    match stated:
        case None:
            return {}
        case str(source):
            return {"default": source}
        case dict(named) if all(isinstance(source, str) for source in named.values()):
            return named
        case list(entries) if all(
            isinstance(entry, dict) and {"name", "template"} <= entry.keys() for entry in entries
        ):
            return {str(entry["name"]): str(entry["template"]) for entry in entries}
    raise StartupError(f"chat_template in {folder} must be a string or a list of named templates")
