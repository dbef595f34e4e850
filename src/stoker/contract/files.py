"""Reading text files, as people and editors really save them."""

import codecs
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.contract.errors import StartupError


def read_text(path: Path) -> str:
    """The file without its byte-order mark, and with Unix line ends."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: {error}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The file's JSON object. An optional file that is absent reads as an empty one."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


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
