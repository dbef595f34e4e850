"""Names an entry after all that its bytes depend on, so that a stale one is never looked up.

A name has two halves. The first is quick to work out, and is known before the model is declared.
The second covers every byte of the checkpoint, and the matrices that the rank has declared.
"""

import functools
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stoker.contract.model_files import ModelFiles
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import MatrixSpec, MatrixStorage, NgramTableSpec, TensorSpec
from stoker.weights.cache.sealed import FORMAT_VERSION

_PACKAGE = Path(__file__).parents[2]
# The Python that can change a packed value. It counts beside the release's number, which stays the
# same while a checkout of the source changes.
_PACKING_CODE = ("weights", "ops", "manifest", "models")


def weight_files(files: ModelFiles) -> list[Path]:
    """Every file that a weight is read from has a stamp, a vision tower's included."""
    return [files.folder / name for name in sorted(files.stamps)]


def source_key(files: ModelFiles, kernels: Any, dtype: str, round_to: str | None) -> str:
    """Returns a name's first half. `kernels` is the module of one instruction set."""
    samples = [(stamp.size, stamp.digest) for _, stamp in sorted(files.stamps.items())]
    build = FORMAT_VERSION, release(), _code_digest(kernels.__file__), kernels.prefers_one_stream()
    return _key(build, samples, files.config_text, files.pooling is None, dtype, round_to)


def manifest_key(manifest: Manifest, checkpoint_digest: bytes) -> str:
    """Returns a name's second half. It also covers all that a check of the tensors looks at."""
    halves = [
        [
            matrix_key(record) if isinstance(record, MatrixSpec) else record
            for record in records
            if isinstance(record, MatrixSpec | TensorSpec | NgramTableSpec)
        ]
        for records in (manifest.records, manifest.remote_records)
    ]
    return _key(checkpoint_digest, halves, manifest.skipped_tensors)


@functools.cache
def matrix_key(matrix: MatrixSpec) -> str:
    """It is the same before and after the matrix has been measured."""
    return _key(replace(matrix, storage=MatrixStorage()))


@functools.cache
def release() -> str:
    """Returns the installed version. Importing `importlib.metadata` would slow every start."""
    for folder in sys.path:
        for path in Path(folder).glob("stoker-*.dist-info"):
            return path.stem.removeprefix("stoker-")
    return "unknown"


@functools.cache
def _code_digest(kernels_file: str) -> bytes:
    paths = [
        f"{folder}/{name}"
        for package in _PACKING_CODE
        for folder, _, names in os.walk(_PACKAGE / package)
        for name in names
        if name.endswith(".py")
        and not name.startswith(".")  # An editor's lock file is a dead link.
    ]
    digest = hashlib.sha256()
    for path in [kernels_file, *sorted(paths)]:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            digest.update(file.read())
    return digest.digest()


def _key(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]
