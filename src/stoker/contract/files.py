"""Reads and writes the user's files, and turns each failure into a `StartupError`."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from stoker.contract.errors import StartupError


def user_path(text: str | Path) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it does not raise for an unknown `~user`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_text(path: Path) -> str:
    """Returns the file's text without a byte-order mark, and with Unix line ends."""
    try:
        return decode_file(path).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise StartupError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def decode_file(path: Path, errors: str = "strict") -> str:
    """Returns the text of a file in UTF-8, or in UTF-16 with a byte-order mark.

    Every text file of the user's is decoded here. `errors` names the `codecs` error handler.
    """
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return str(text)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Returns the file's JSON object. An optional file that is absent reads as an empty one."""
    if optional and not path.exists():
        return {}
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_json_value(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise StartupError(f"{path}, line {error.lineno}: {json_fault(error)}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path}: {json_fault(error)}") from None


def json_fault(error: ValueError | RecursionError) -> str:
    """Returns a short explanation of why `json.loads` refused a text."""
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "its JSON is nested too deeply, or holds a giant number"


def read_image_settings(folder: Path) -> dict[str, Any]:
    """Returns the image processor's settings that are not null."""
    processor = read_json(folder / "processor_config.json", optional=True)
    settings = processor.get("image_processor")  # newer checkpoints nest them here
    if not isinstance(settings, dict):
        settings = read_json(folder / "preprocessor_config.json", optional=True)
    return {name: value for name, value in (processor | settings).items() if value is not None}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` in the block into a `StartupError` that names the file."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
