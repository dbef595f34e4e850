"""Copies checkpoints, and changes their tensors and their JSON files."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file


def edit_tensors(folder, changes):
    """None removes a tensor."""
    stored = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in stored.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def copy_model(source, folder, **config_changes):
    folder = Path(shutil.copytree(source, folder / "model"))
    edit_json(folder / "config.json", **config_changes)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def copy_with_tensors(tiny, tmp_path, tensors, **config):
    folder = copy_model(tiny, tmp_path, **config)
    edit_tensors(folder, tensors)
    return folder
