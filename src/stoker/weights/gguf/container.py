"""A GGUF as a whole: the metadata of its first file, and the tensors of all its files."""

import contextlib
import functools
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import GgufHeader
from stoker.weights.gguf.header import (
    MOST_KEPT_ITEMS,
    MOST_TENSORS,
    Source,
    parse_header,
    parse_long_value,
)

REQUIRED: Any = object()  # as a default, it makes an error of a missing key
# llama.cpp finds the files of a split model by this ending alone.
SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")
# These tensors are really settings, so they are read with the header.
_ROPE_VECTORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

OpenSource = Callable[[str], contextlib.AbstractContextManager[Source]]  # by a file's name


class Gguf:
    """Errors about a key do not name the file, since their callers do."""

    def __init__(self, folder: Path, header: GgufHeader) -> None:
        self.folder = folder
        self.header = header
        self.path = folder / header.files[0]
        self.metadata = header.metadata
        self.tensors = header.tensors
        self.vectors = header.vectors

    def __contains__(self, key: str) -> bool:
        return key in self.metadata or key in self.header.long_values

    def get(self, key: str, kind: Any = Any, default: Any = REQUIRED) -> Any:
        """Returns a value as this type. A long one is read from the file at each call."""
        if key in self.metadata:
            value = self.metadata[key]
        elif place := self.header.long_values.get(key):
            with _open_file(self.folder, self.header.files[0]) as source:
                value = parse_long_value(source, place)
        elif default is REQUIRED:
            raise StartupError(f"its metadata lacks {key}")
        else:
            return default
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(f"{key}: {error}") from None

    def length(self, key: str) -> int:
        """Returns the number of an array's items without reading them, or 0 if it is absent."""
        if place := self.header.long_values.get(key):
            return place.length
        return len(self.get(key, list, ()))


def open_gguf(path: Path) -> Gguf:
    """Any split of a model may be named."""
    folder = path.absolute().parent
    return Gguf(folder, read_local_headers(folder, path.name))


def read_local_headers(folder: Path, name: str) -> GgufHeader:
    """Reads them once for as long as the files stay the same. The result must not be changed."""
    names = split_names(name)
    return _read_versions(folder, names[0], tuple(_version(folder / each) for each in names))


def split_names(name: str) -> list[str]:
    """Returns the names of all the files that make up a model with this one, in order."""
    match = SPLIT_NAME.fullmatch(name)
    if not match or not 0 < int(match["number"]) <= int(match["count"]):
        return [name]
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def read_headers(name: str, open_source: OpenSource) -> GgufHeader:
    """Returns one header for the file of this name and its fellow splits."""
    names = split_names(name)
    whole: GgufHeader | None = None
    for number, own_name in enumerate(names):
        with open_source(own_name) as source:
            header = parse_header(source)
            _check_split(source, header, number, len(names))
            _read_rope_vectors(source, header)
        whole = _joined(whole, header, source) if whole else header
    assert whole
    stated = whole.metadata.get("split.tensors.count", len(whole.tensors))
    if len(names) > 1 and stated != len(whole.tensors):
        raise StartupError(
            f"{source.label} and its fellow splits have {len(whole.tensors)} tensors of "
            f"{short_repr(stated)}"
        )
    return whole


@functools.lru_cache(maxsize=4)
def _read_versions(folder: Path, name: str, _versions: object) -> GgufHeader:
    return read_headers(name, functools.partial(_open_file, folder))


def _version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _open_file(folder: Path, name: str) -> Iterator[Source]:
    path = folder / name
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise StartupError(f"{path} is not a GGUF file")
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            yield Source(name, str(path), size, lambda at, n: os.pread(file.fileno(), n, at))
    except FileNotFoundError:
        raise StartupError(f"the GGUF file {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _check_split(source: Source, header: GgufHeader, number: int, count: int) -> None:
    """Merging splits leaves a count of zero."""
    stated_count = header.metadata.get("split.count") or 1
    stated_number = header.metadata.get("split.no", 0)
    if (stated_number, stated_count) == (number, count):
        return
    place = short_repr(stated_number + 1 if isinstance(stated_number, int) else stated_number)
    raise StartupError(
        f"{source.label} is split {place} of {short_repr(stated_count)}, which its name does not "
        "say; splits must keep names such as model-00001-of-00003.gguf"
    )


def _read_rope_vectors(source: Source, header: GgufHeader) -> None:
    for name in _ROPE_VECTORS:
        if place := header.tensors.get(name):
            count = place.size // 4
            data = source.read(place.offset, place.size) if count <= MOST_KEPT_ITEMS else b""
            if place.dtype != "F32" or len(data) != place.size:
                raise StartupError(f"{source.label} has a damaged {name}")
            header.vectors[name] = list(struct.unpack(f"<{count}f", data))


def _joined(whole: GgufHeader, split: GgufHeader, source: Source) -> GgufHeader:
    for name in split.tensors.keys() & whole.tensors.keys():
        raise StartupError(f"{source.label} repeats {short_repr(name)} from an earlier split")
    whole.files += split.files
    whole.tensors |= split.tensors
    whole.vectors |= split.vectors
    if len(whole.tensors) > MOST_TENSORS:
        raise StartupError(f"{source.label} brings the model to more than {MOST_TENSORS} tensors")
    return whole
