"""A GGUF's tensors, under the names and in the form that the model's layers ask for."""

from stoker.contract.model_files import ModelFiles
from stoker.models.gguf.registry import errors_name, find_family
from stoker.weights.formats import Stored
from stoker.weights.gguf.container import Gguf
from stoker.weights.gguf.tensors import stored_tensors


def gguf_tensors(files: ModelFiles) -> Stored:
    """Reads no file, since the front has sent the header."""
    assert files.gguf
    gguf = Gguf(files.folder, files.gguf)
    with errors_name(gguf):
        views = find_family(gguf).tensors()
    if files.mmproj:
        from stoker.models.gguf.towers.registry import find_tower

        views |= find_tower(Gguf(files.folder, files.mmproj)).tensors()
    with errors_name(gguf):
        return stored_tensors(files.folder, views)
