"""Finds the kind of tower that an mmproj holds."""

from stoker.contract.errors import StartupError, short_repr
from stoker.models.gguf.towers import gemma4, muse_glimmer, pixtral, qwen, siglip
from stoker.models.gguf.towers.tower import GgufTower
from stoker.weights.gguf.container import Gguf

_TOWERS = gemma4.TOWERS | muse_glimmer.TOWERS | pixtral.TOWERS | qwen.TOWERS | siglip.TOWERS


def find_tower(mmproj: Gguf) -> GgufTower:
    """A file that also holds an encoder of sound names the tower's kind under a key of its own."""
    kind = mmproj.get("clip.vision.projector_type", str, mmproj.get("clip.projector_type", str, ""))
    if not kind or not mmproj.get("clip.has_vision_encoder", bool, True):
        raise StartupError("it holds no vision tower")
    if kind not in _TOWERS:
        raise StartupError(f"its projector type {short_repr(kind)} is not supported")
    return _TOWERS[kind](mmproj)
