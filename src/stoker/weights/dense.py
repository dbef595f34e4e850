"""The tensors of sentence-transformers' Dense modules, each of which has a file of its own.

All those files use the same names, so a tensor is known here by its module's folder and its name.
"""

from stoker.contract.model_files import ModelFiles
from stoker.weights.checkpoint import read_headers
from stoker.weights.dummy import random_tensor
from stoker.weights.formats import Stored


def dense_tensors(files: ModelFiles) -> Stored:
    return {
        f"{dense.path}.{name}": tensor
        for dense in files.dense_modules
        for name, tensor in read_headers(files.folder, [dense.weights_file]).items()
    }


def random_dense_tensors(files: ModelFiles) -> Stored:
    """Makes them up from the modules' configs, for uses that download no weights."""
    shapes: dict[str, tuple[int, ...]] = {}
    for dense in files.dense_modules:
        shapes[f"{dense.path}.linear.weight"] = dense.out_features, dense.in_features
        if dense.bias:
            shapes[f"{dense.path}.linear.bias"] = (dense.out_features,)
    return {name: random_tensor(name, shape, "F32") for name, shape in shapes.items()}
