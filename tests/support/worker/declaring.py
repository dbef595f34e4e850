"""Declares a model, or loads single matrices, in the test's own process."""

from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.records import MatrixSpec
from stoker.models.registry import read_config
from stoker.weights.checkpoint import read_headers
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
