"""The record of a model's files, which the front makes once and sends to every worker.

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
from stoker.contract.pooling import DenseModule, PoolingModel
from stoker.contract.settings import Dtype

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TIKTOKEN_FILE = "tiktoken.model"  # Kimi's, which is read only where there is no tokenizer.json
WORDPIECE_FILE = "vocab.txt"  # BERT's, likewise
VOCABULARY_FILES = TOKENIZER_FILE, TIKTOKEN_FILE, WORDPIECE_FILE  # in order of preference
TEMPLATE_FOLDER = "additional_chat_templates"
# These three are sentence-transformers'.
MODULES_FILE = "modules.json"
SENTENCE_LENGTH_FILE = "sentence_bert_config.json"
SENTENCE_CONFIG_FILE = "config_sentence_transformers.json"

# Hashing whole checkpoints would double the time of a start, so files are sampled.
SAMPLE_BYTES = 4096
SAMPLES_PER_CHECKPOINT = 256
FEWEST_SAMPLES_PER_FILE = 8


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """A fingerprint that tells one version of a file from another."""

    size: int
    digest: bytes  # a hash of evenly spaced samples, which include the first and last bytes
    modified_ns: int  # comparable only within one file system

    def has_same_content(self, other: "Stamp") -> bool:
        return (self.size, self.digest) == (other.size, other.digest)


class TensorPlace(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where the bytes of a tensor are."""

    file: str  # one of the model's shards by name, or else the absolute path of a staged file
    offset: int
    size: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


class LongValue(msgspec.Struct, frozen=True, array_like=True):
    """A value of a GGUF's metadata, such as its vocabulary, that is left in the first file."""

    kind: int  # as GGUF numbers the types of values
    offset: int
    length: int  # an array's items, or a string's bytes


class GgufHeader(msgspec.Struct):
    """What a GGUF says of itself. Workers get this, and so never step through its vocabulary."""

    files: list[str]  # its splits in order, by their names in the model's folder
    metadata: dict[str, Any] = {}
    long_values: dict[str, LongValue] = {}
    tensors: dict[str, TensorPlace] = {}  # under GGUF's names and types; shapes are as in torch
    vectors: dict[str, list[float]] = {}  # the values of the tensors that hold RoPE's settings


class WeightUpdate(msgspec.Struct):
    """The weights after an update. A worker that has this reads no header of the model's files."""

    number: int  # tells these weights from any others; 0 for those of the model's own files
    dtype: Dtype  # what `--dtype auto` meant at the start, which an update does not change
    tensors: dict[str, TensorPlace]  # by the family's names; random tensors are left out

    def check_staged_files(self) -> None:
        for name, place in self.tensors.items():
            path = Path(place.file)
            end = place.offset + place.size
            if path.is_absolute() and not (path.is_file() and path.stat().st_size >= end):
                raise StartupError(
                    f"{path}, which holds the updated {name}, is missing or damaged, and replies "
                    "cannot go on with other weights"
                )


class ModelFiles(msgspec.Struct, kw_only=True, dict=True):
    """A model at one commit, or a folder as it was when the server started.

    Paths are absolute, because a worker may start in another working directory.
    """

    name: str  # the Hub id or path that the user gave
    location: str  # the folder on this machine
    config_text: str  # JSON, with the overrides applied; MessagePack cannot hold every JSON value
    config_name: str = CONFIG_FILE  # or a GGUF's first file, or any lone config in `stoker plan`
    config_location: str | None = None  # the folder of `--hf-config-path`
    gguf: GgufHeader | None = None
    mmproj: GgufHeader | None = None  # the file of a GGUF's vision tower, if that is used
    image_settings_text: str | None = None  # JSON; None if they are still to be read
    language_model_only: bool = False  # the tower's and the image processor's settings go unread
    why_no_images: str | None = None  # set if unusable settings made it `language_model_only`
    commit: str | None = None  # None for a folder of the user's own
    cache: str | None = None  # the Hub cache that `--download-dir` names
    tokenizer_location: str | None = None  # None: the model's own folder or GGUF
    shards: list[str] = []  # the weights' files; empty if the weights were not asked for
    stamps: dict[str, Stamp] = {}  # for the shards and their index, by file name
    draft: "ModelFiles | None" = None  # the draft model for speculative decoding
    # After an update, `stamps` has only the shards from which a tensor is still read.
    update: WeightUpdate | None = None
    pooling: PoolingModel | None = None  # None for a model that generates

    @classmethod
    def of(cls, source: "Path | Self") -> Self:
        """Returns the record itself, or makes one for a folder, without overrides or weights."""
        if not isinstance(source, Path):
            return source
        config = json.dumps(read_json(source / CONFIG_FILE, optional=True))
        return cls(name=str(source), location=str(source.absolute()), config_text=config)

    @property
    def folder(self) -> Path:
        return Path(self.location)

    @property
    def tokenizer_path(self) -> Path:
        """The folder or the GGUF file that has the tokenizer and the chat templates."""
        return Path(self.tokenizer_location or self.gguf_path or self.location)

    @property
    def config_path(self) -> Path:
        """The path to name in errors. For the content use `config`, which has the overrides."""
        if self.config_location:
            return Path(self.config_location) / CONFIG_FILE
        return self.folder / self.config_name

    @property
    def gguf_path(self) -> Path | None:
        """The first file of a GGUF, which has its metadata. `stoker plan` does not download it."""
        return self.folder / self.gguf.files[0] if self.gguf else None

    @property
    def dense_modules(self) -> tuple[DenseModule, ...]:
        """The layers whose weights are in files of their own, which `shards` does not list."""
        return self.pooling.dense_modules if self.pooling and not self.gguf else ()

    @property
    def update_number(self) -> int:
        return self.update.number if self.update else 0

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self.config_text)
        return config

    def image_settings(self) -> dict[str, Any]:
        """Returns the image processor's settings."""
        if self.image_settings_text is not None:
            return dict(json.loads(self.image_settings_text))
        return {} if self.is_lone_config else read_image_settings(self.folder)

    def generation_config(self) -> dict[str, Any]:
        if self.is_lone_config and not self.config_location:
            return {}
        return read_json(self.config_path.with_name(GENERATION_FILE), optional=True)

    def check_unchanged(self) -> None:
        """Refuses weights that may no longer be those that the server started with.

        The samples miss most small edits, so a new modification time also counts as a change.
        """
        for name, stamp in stamp_files(self.folder, list(self.stamps)).items():
            if stamp != self.stamps[name]:
                only_time_differs = stamp.has_same_content(self.stamps[name])
                evidence = " (by its time of modification)" if only_time_differs else ""
                raise StartupError(
                    f"{self.folder / name} has changed since the server started{evidence}, and "
                    "replies cannot go on with other weights; start the server again"
                )
        if self.update:
            self.update.check_staged_files()
        if self.draft:
            self.draft.check_unchanged()

    @property
    def is_lone_config(self) -> bool:
        """Whether the config is a GGUF or a named file, beside which nothing is the model's."""
        return self.config_name != CONFIG_FILE


def find_tokenizer_file(folder: Path) -> Path | None:
    """Returns the file that holds the vocabulary, if the folder has one."""
    return next(filter(Path.exists, (folder / name for name in VOCABULARY_FILES)), None)


def stamp_files(folder: Path, names: list[str]) -> dict[str, Stamp]:
    num_samples = max(FEWEST_SAMPLES_PER_FILE, SAMPLES_PER_CHECKPOINT // max(1, len(names)))
    return {name: _stamp(folder / name, num_samples) for name in names}


def _stamp(path: Path, num_samples: int) -> Stamp:
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            last_offset = max(0, status.st_size - SAMPLE_BYTES)
            offsets = {last_offset * index // (num_samples - 1) for index in range(num_samples)}
            for offset in sorted(offsets):
                digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    except FileNotFoundError:
        kind = "safetensors" if path.suffix == ".safetensors" else "model's"
        raise StartupError(f"the {kind} file {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return Stamp(status.st_size, digest.digest(), status.st_mtime_ns)


def read_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Returns a tokenizer's chat templates by name, in transformers' order of loading.

    `.jinja` files replace the templates in JSON files. Where they include no default, transformers
    refuses a plain chat, and this takes the default from the JSON.
    """
    paths = {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        paths = {"default": default} | paths
    templates = {name: read_text(path) for name, path in paths.items()}
    if "default" in templates:
        return templates
    json_templates = _templates_in_json(folder, tokenizer_config)
    if not templates:
        return json_templates
    if "default" in json_templates:
        return {"default": json_templates["default"]} | templates
    return templates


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
