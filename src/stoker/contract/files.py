"""Files: their names and text as people really type and save them, and writing them."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from stoker.contract.errors import StartupError


def user_path(text: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` raises on `~models`, which is only a wrong name."""
    return Path(os.path.expanduser(text))


def read_text(path: Path) -> str:
    """The file without its byte-order mark, and with Unix line ends."""
    try:
        return decode_file(path).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise StartupError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def decode_file(path: Path, errors: str = "strict") -> str:
    """Every text file of the user's is read here: UTF-8, or UTF-16 with a byte-order mark.

    `errors` names a handler of `codecs` for bytes that are not text.
    """
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return str(text)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The file's JSON object. An optional file that is absent reads as an empty one."""
    if optional and not path.exists():
        return {}
    text = read_text(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise StartupError(f"{path}, line {error.lineno}: {json_fault(error)}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path}: {json_fault(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def json_fault(error: ValueError | RecursionError) -> str:
    """Why `json.loads` refused a text."""
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "its JSON is nested too deeply, or holds a giant number"


def read_image_settings(folder: Path) -> dict[str, Any]:
    """Without nulls. Newer checkpoints nest them in the processor's file."""
    processor = read_json(folder / "processor_config.json", optional=True)
    stated = processor.get("image_processor")
    if not isinstance(stated, dict):
        stated = read_json(folder / "preprocessor_config.json", optional=True)
    return {name: value for name, value in (processor | stated).items() if value is not None}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write the file into one line."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
