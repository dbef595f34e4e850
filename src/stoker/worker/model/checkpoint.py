"""A model's config and tensors together, from its files or made up at random."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Dtype
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import ModelConfig
from stoker.models.model import Model
from stoker.weights.checkpoint import StoredTensor, read_headers
from stoker.weights.dense import dense_tensors, random_dense_tensors
from stoker.weights.dummy import random_like, random_weights
from stoker.weights.formats import Expected, Stored
from stoker.weights.names import renamed, with_root
from stoker.weights.source import TensorSource
from stoker.weights.store import WeightStore
from stoker.worker.model.rank_model import RankModel, declare_model

MakeStore = Callable[[TensorSource, Dtype, str | None], WeightStore]


class Checkpoint(NamedTuple):
    config: ModelConfig
    source: TensorSource
    make_store: MakeStore = WeightStore  # The weight cache has a kind of its own.

    @classmethod
    def of(cls, config: ModelConfig, tensors: Stored) -> "Checkpoint":
        """Gives the tensors the names that the family's layers ask for."""
        renames = tensor_renames(config)
        if config.calibrates_another_cache:
            scales = (".k_scale", ".v_scale", ".kv_scale")
            tensors = {name: each for name, each in tensors.items() if not name.endswith(scales)}
        if config.pooling and not config.is_encoder:
            dense = tuple(f"{each.path}." for each in config.pooling.dense_modules)
            tensors = with_root(tensors, renames, outside=dense)
        return cls(config, TensorSource(renamed(tensors, renames), config.schemes))


OpenDraft = Callable[[], Checkpoint]  # It is called only if the settings name a draft model.


def tensor_renames(config: ModelConfig) -> dict[str, str]:
    """Returns the renames of the language model's tensors, and then those of the tower's."""
    vision = config.vision_class
    return {**config.tensor_renames, **(vision.tensor_renames if vision else {})}


def open_checkpoint(
    config: ModelConfig, files: ModelFiles, *, with_mtp: bool = False
) -> Checkpoint:
    """Reads the headers. Files that were resolved without weights get random tensors.

    A config alone does not show an MTP layer, so random tensors include one only `with_mtp`.
    """
    if files.update:
        return updated_checkpoint(config, files)
    if not files.shards:
        return dummy_checkpoint(config, files, with_mtp=with_mtp)
    if files.gguf:
        return Checkpoint.of(config, read_gguf_tensors(files))
    return Checkpoint.of(config, read_headers(files.folder, files.shards) | dense_tensors(files))


def read_gguf_tensors(files: ModelFiles) -> Stored:
    from stoker.worker.model.gguf import gguf_tensors

    return gguf_tensors(files)


def updated_checkpoint(config: ModelConfig, files: ModelFiles) -> Checkpoint:
    assert files.update
    tensors = {} if files.shards else dict(dummy_checkpoint(config, files).source.tensors)
    for name, place in files.update.tensors.items():
        path = files.folder / place.file
        tensors[name] = StoredTensor(path, place.offset, place.size, place.dtype, place.shape)
    return Checkpoint(config, TensorSource(tensors, config.schemes))


class _SourceOfMtp(TensorSource):
    """It has no tensors, but claims the projection by which a family recognises its MTP layer."""

    def holds(self, module: str) -> bool:
        return module.endswith((".eh_proj", "mtp.fc", "mtp.fc_hidden"))


def dummy_checkpoint(
    config: ModelConfig, model: ModelFiles | Path, *, with_mtp: bool = False
) -> Checkpoint:
    def expected_tensors() -> dict[str, Expected]:
        store = WeightStore(TensorSource({}), "bfloat16")
        target = declare_model(config, store)
        tensors = store.expectations(target.manifest).tensors
        if with_mtp and isinstance(target.network, Model):
            builder = ManifestBuilder(_SourceOfMtp({}), store, None)
            if mtp := config.build_mtp(builder, target.network):
                layer = RankModel(config, builder, store, network=mtp, head=target.head)
                tensors |= store.expectations(layer.manifest).tensors
        return tensors

    files = ModelFiles.of(model)
    if files.gguf:
        return Checkpoint.of(config, random_like(read_gguf_tensors(files)))
    tensors = random_weights(files, expected_tensors) | random_dense_tensors(files)
    return Checkpoint.of(config, tensors)
