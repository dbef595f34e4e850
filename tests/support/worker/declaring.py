"""Declares a model, or loads single matrices, in the test's own process."""

import numpy as np
from safetensors.torch import save_file

from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.records import MatrixSpec, Piece
from stoker.models.registry import read_config
from stoker.ops.layouts import Layout
from stoker.ops.rows import decode
from stoker.weights.checkpoint import read_headers
from stoker.weights.matrices import PieceReader
from stoker.weights.quant_config import read_schemes
from stoker.weights.source import TensorSource
from stoker.weights.store import WeightStore
from stoker.worker.model.checkpoint import Checkpoint


def read_checkpoint(folder):
    return Checkpoint.of(read_config(folder), read_headers(folder))


def load_matrices(ops, folder, quantization_config, *matrices):
    """Each matrix is a shape and its pieces. Together they must use all of the folder's tensors."""
    source = TensorSource(read_headers(folder), read_schemes(quantization_config))
    store = WeightStore(source, ops.dtype)
    builder = ManifestBuilder(source, store)
    handles = [
        builder.matrix(
            MatrixSpec(name="", shape=shape, pieces=tuple(pieces), experts=range(shape.experts))
        )
        for shape, pieces in matrices
    ]
    manifest = builder.finish()
    store.check(manifest)
    store.load(ops, manifest, builder.handles, lambda weight: None)
    return [handle.value for handle in handles]


def decode_module(folder, quantization_config, stored, shape, module="layer"):
    """Saves one module's tensors, by suffix, and returns its layout and its weights as loaded."""
    tensors = {f"{module}.{suffix}": each.contiguous() for suffix, each in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    source = TensorSource(read_headers(folder), read_schemes(quantization_config))
    piece = Piece(f"{module}.weight", tuple(shape), first=0, rows=shape[0])
    weight = source.weight(piece, shape[1])
    assert all(each.matches(source.tensors.get(name)) for name, each in weight.expected.items())
    assert tensors.keys() <= {*weight.expected, *weight.ignored, *weight.ignored_if_zero}
    reader = PieceReader(piece, weight, Layout.plain("float32"))
    layout, order = reader.resolve_layout()
    return layout, np.concatenate([decode(rows, layout, order) for rows in reader.rows()])
