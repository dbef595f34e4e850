"""Finds all that can be known of a model without downloading its weights."""

from pathlib import Path
from typing import NamedTuple

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import CONFIG_FILE, ModelFiles
from stoker.contract.settings import Settings
from stoker.models.resolve import needs_mtp, resolve_without_weights
from stoker.weights.checkpoint import StoredTensor, combine_shards, read_headers
from stoker.weights.dense import random_dense_tensors
from stoker.weights.dummy import random_like
from stoker.weights.formats import Stored
from stoker.weights.hub import Snapshot
from stoker.worker.model.checkpoint import read_gguf_tensors


class CheckpointInfo(NamedTuple):
    files: ModelFiles  # with no shards, and no draft model
    tensors: Stored | None  # the tensors' names, types and shapes; None if there are no headers
    why_not: str = ""  # if there are safetensors files whose headers could not be read


class _RemoteTensor(StoredTensor):
    def equals(self, other: StoredTensor) -> bool:
        """Only a tied embedding and head are compared, and those are nearly always equal."""
        return (self.dtype, self.shape) == (other.dtype, other.shape)


def read_checkpoint_info(settings: Settings) -> CheckpointInfo:
    """The model is a Hub id, a folder, or a config file under any name."""
    snapshot, files = resolve_without_weights(settings)
    if files.gguf:
        return CheckpointInfo(files, random_like(read_gguf_tensors(files)))
    if files.config_name != CONFIG_FILE:
        return CheckpointInfo(files, None)
    dense = random_dense_tensors(files)
    try:
        shards = snapshot.shards(mtp=needs_mtp(settings))
        if snapshot.commit is None or snapshot.holds(shards):
            return CheckpointInfo(files, read_headers(snapshot.folder, shards) | dense)
    except StartupError as error:
        has_any = any(snapshot.folder.glob("*.safetensors"))
        return CheckpointInfo(files, None, str(error) if has_any else "")
    try:
        headers = _remote_headers(snapshot, shards)
    except Exception as error:  # The library lets its HTTP client's many errors through.
        return CheckpointInfo(
            files, None, f"the Hub gave no headers: {short_repr(str(error), 100)}"
        )
    return CheckpointInfo(files, combine_shards(snapshot.folder, headers) | dense)


def _remote_headers(snapshot: Snapshot, shards: list[str]) -> dict[str, Stored]:
    """Returns each shard's tensors. Range requests fetch only the start of each file."""
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import parse_safetensors_file_metadata

    def read(shard: str) -> Stored:
        header = parse_safetensors_file_metadata(
            snapshot.name, shard, revision=snapshot.commit, token=snapshot.token, timeout=30
        )
        return {
            name: _RemoteTensor(Path(shard), 0, end - begin, tensor.dtype, tuple(tensor.shape))
            for name, tensor in header.tensors.items()
            for begin, end in [tensor.data_offsets]
        }

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(shards, threads.map(read, shards), strict=True))
