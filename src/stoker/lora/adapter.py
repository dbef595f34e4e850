"""An adapter that the front has read: its config, and a private copy of its tensors.

The copy is what every worker is sent, also after a crash. So an adapter's bits never change,
whatever becomes of the files that it came from.
"""

import hashlib
import mmap
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stoker.contract.errors import RequestError, StartupError, explained, short_repr
from stoker.contract.files import user_path
from stoker.contract.lora import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from stoker.lora.peft_config import read_peft_config
from stoker.system.scratch import scratch_file
from stoker.weights.hub import find_snapshot

PART_BYTES = 4 << 20  # The copy is made, and later sent, in parts of this size.
_PICKLES = ("adapter_model.bin", "adapter_model.pt")


class Adapter:
    def __init__(self, name: str, path: str, folder: Path) -> None:
        """Reads the files in `folder`, or raises `StartupError`. It blocks meanwhile."""
        self.name = name
        self.path = path  # the folder or Hub id, as the user gave it
        self.config, fields = read_peft_config(folder)
        self.base = _text(fields.get("base_model_name_or_path"))
        self.base_revision = _text(fields.get("revision")) or None
        self._copy = scratch_file()
        weakref.finalize(self, self._copy.close)
        content = hashlib.sha256(msgspec.msgpack.encode(self.config))
        try:
            with (folder / ADAPTER_WEIGHTS_FILE).open("rb") as file:
                while part := file.read(PART_BYTES):
                    content.update(part)
                    self._copy.write(part)
            self._copy.flush()
        except OSError as error:
            raise StartupError(f"cannot copy {ADAPTER_WEIGHTS_FILE}: {explained(error)}") from None
        if not self._copy.tell():
            raise StartupError(f"{ADAPTER_WEIGHTS_FILE} is empty")
        # Workers and the prefix cache know an adapter by this alone, and never by its name.
        self.digest = content.digest()

    def parts(self) -> Iterator[memoryview]:
        """Yields the safetensors file in views, which take no memory until they are read."""
        descriptor = self._copy.fileno()
        whole = memoryview(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ))
        for start in range(0, len(whole), PART_BYTES):
            yield whole[start : start + PART_BYTES]


def read_adapter(
    name: str,
    path: str,
    cache: str | None,
    folder: Path | None = None,
    *,
    revision: str | None = None,
    also: tuple[str, ...] = (),
    token: str | None = None,
) -> Adapter:
    """Returns the adapter at `path`, or raises `RequestError`, with 404 if there is none.

    A caller that has found the `folder` passes it. Otherwise a Hub id is downloaded into `cache`,
    with any further files that match the patterns in `also`.
    """
    try:
        folder = folder or _find_folder(path, revision, cache, also, token)
        _check_files(folder)
    except (StartupError, OSError, ValueError) as error:
        status = 400 if isinstance(error, _PickleError) else 404
        raise refusal(name, explained(error), status) from None
    try:
        return Adapter(name, path, folder)
    except (StartupError, OSError, ValueError) as error:
        raise refusal(name, explained(error)) from None


def refusal(name: str, cause: str, status: int = 400) -> RequestError:
    message = f"The LoRA adapter {short_repr(name, 200)} cannot be loaded: {cause.rstrip('.')}."
    return RequestError(message, "lora_path", status)


def _find_folder(
    path: str, revision: str | None, cache: str | None, also: tuple[str, ...], token: str | None
) -> Path:
    if user_path(path).is_file():
        raise StartupError(f"{path} is a file; name the folder that holds {ADAPTER_CONFIG_FILE}")
    patterns = [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, *also]
    snapshot = find_snapshot(
        path, revision, cache, required=ADAPTER_CONFIG_FILE, patterns=patterns, token=token
    )
    if snapshot.listing and ADAPTER_WEIGHTS_FILE not in snapshot.listing:
        _refuse_pickles(snapshot.listing.intersection(_PICKLES))
    return snapshot.folder


class _PickleError(StartupError):
    """An adapter's tensors are only in a file that could run code if it were read."""


def _check_files(folder: Path) -> None:
    if not (folder / ADAPTER_WEIGHTS_FILE).is_file():
        _refuse_pickles(frozenset(name for name in _PICKLES if (folder / name).exists()))
    for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise StartupError(f"there is no {name} in {short_repr(str(folder), 200)}")


def _refuse_pickles(names: frozenset[str]) -> None:
    if names:
        raise _PickleError(
            f"its tensors are only in {min(names)}, which is a pickle and is never opened. Save it "
            f"as {ADAPTER_WEIGHTS_FILE}"
        )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
