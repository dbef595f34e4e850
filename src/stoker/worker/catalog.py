"""Tells the front what the model is made of, so that it can check weight updates."""

import msgspec

from stoker.contract.model_files import ModelFiles, TensorPlace
from stoker.contract.weight_updates import Catalog
from stoker.manifest.records import MatrixSpec
from stoker.models.model import Model
from stoker.ops.backend import Backend
from stoker.weights.dummy import RandomTensor
from stoker.worker.model.checkpoint import tensor_renames
from stoker.worker.model.rank_model import RankModel
from stoker.worker.startup.declaration import Declaration


def encoded_catalog(declaration: Declaration, files: ModelFiles, ops: Backend) -> bytes:
    """Every rank's manifest names all ranks' tensors, so rank 0 needs no other."""
    model = declaration.model
    shard_names = {files.folder / shard: shard for shard in files.stamps}
    stored = {}
    for name, tensor in model.store.source.tensors.items():
        is_random = isinstance(tensor, RandomTensor)
        file = "" if is_random else shard_names.get(tensor.path, str(tensor.path))
        stored[name] = TensorPlace(file, tensor.offset, tensor.size, tensor.dtype, tensor.shape)
    required = _used_tensors(model)
    used = dict(required)
    for other in declaration.models[1:]:
        if other.store is model.store:  # An MTP layer is in the model's checkpoint.
            used |= _used_tensors(other)
    aliases = model.network.embedding.aliases if isinstance(model.network, Model) else {}
    pieces = (piece for matrix in model.manifest.everywhere(MatrixSpec) for piece in matrix.pieces)
    dense_files = {f"{each.path}.": each.weights_file for each in files.dense_modules}
    optional = (
        name for name in used if name not in required or name.startswith(tuple(dense_files))
    )
    catalog = Catalog(
        dtype=model.store.dtype,
        is_on_gpu=getattr(ops.buffer((1,)), "is_cuda", False),
        stored=stored,
        used=used,
        optional=list(optional),
        renames=tensor_renames(model.config),
        skipped=list(model.manifest.skipped_tensors),
        aliases={alias: name for alias, name in aliases.items() if name in used},
        has_interleaved_experts=any(piece.columns and piece.columns.step > 1 for piece in pieces),
        dense_files=dense_files,
    )
    return msgspec.msgpack.encode(catalog)


def _used_tensors(model: RankModel) -> dict[str, tuple[str, ...]]:
    """Returns the types that each may have."""
    stored = model.store.source.tensors
    expected = model.store.expectations(model.manifest)
    # Loading reads these too, to see that they are zero.
    used = {name: (stored[name].dtype,) for name in expected.ignored_if_zero & stored.keys()}
    return used | {name: tuple(each.dtypes) for name, each in expected.tensors.items()}
