"""Finds the mmproj, the file in which llama.cpp keeps a GGUF's vision tower.

Nothing in the format ties an mmproj to its model, and a folder may hold those of many models. So
one is taken only if its tower fits the model, and its names do not point to another.
"""

import json
import logging
import re
from pathlib import PurePosixPath

from msgspec.structs import replace

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.models.overrides import overridden
from stoker.models.registry import find_architecture, read_config_for_any_length
from stoker.weights.gguf.container import Gguf, read_local_headers, split_names
from stoker.weights.gguf.locate import remote_header
from stoker.weights.hub import Snapshot

_TYPES = ("bf16", "f16", "f32", "q8_0")  # in the order of preference
# These words of a file's name say nothing about which model it is.
_OTHER_WORDS = re.compile(
    r"(?<![a-z0-9])(mmproj|model|gguf|ud|\d{5}-of-\d{5}|b?fp?\d+|(mx|nv)fp4|i?q\d(_[a-z0-9]{1,3})*)"
    r"(?![a-z0-9])"
)
_MOST_REASONS = 3

log = logging.getLogger("stoker")


def with_mmproj(settings: Settings, snapshot: Snapshot, files: ModelFiles) -> ModelFiles:
    """Returns a GGUF's files with its tower, or else with the reason why it takes no images."""
    assert files.gguf
    model = Gguf(files.folder, files.gguf)
    if settings.mmproj:
        name = _named_file(settings.mmproj, snapshot)
        try:
            return _with_tower(settings, files, model, _open(snapshot, name))
        except StartupError as error:
            raise StartupError(f"--mmproj {settings.mmproj}: {error}") from None

    reasons = []
    doubtful = None  # one that fits, but states another model's name
    for name in _candidates(snapshot, model):
        try:
            mmproj = _open(snapshot, name)
            seeing = _with_tower(settings, files, model, mmproj)
            if _has_same_name(model, mmproj):
                log.info("Images go through the tower in %r.", name)
                return seeing
            # A repository is one model's. In a folder, a file's own name may show whose it is.
            if not snapshot.commit and not _is_named_after(model, name):
                raise StartupError(f"it is of {_shown_name(mmproj)}; --mmproj takes it even so")
            doubtful = doubtful or (name, mmproj, seeing)
        except StartupError as error:
            reasons.append(f"{short_repr(name, 200)} is not used, since {error}")
    if doubtful:
        name, mmproj, seeing = doubtful
        log.warning(
            "Images go through the tower in %r, which is of %s, though the model is %s. If that is "
            "wrong, name the right file with --mmproj, or pass --language-model-only.",
            *(name, _shown_name(mmproj), _shown_name(model)),
        )
        return seeing
    architecture = find_architecture(files.config)
    if not reasons and not (architecture and architecture.vision):
        return files
    # A client sees the reason, and has no use for this machine's paths.
    reason = "; ".join(reasons[:_MOST_REASONS]).replace(f"{files.folder}/", "")
    reason = reason or "there is no mmproj file beside the model"
    return replace(files, language_model_only=True, why_no_images=reason)


def _named_file(value: str, snapshot: Snapshot) -> str:
    """`--mmproj` is a path, or the name of a file in the model's folder or repository."""
    path = user_path(value).absolute()
    is_beside = value in (snapshot.listing or ()) or snapshot.holds([value])
    return value if is_beside and not path.exists() else str(path)


def _candidates(snapshot: Snapshot, model: Gguf) -> list[str]:
    """Returns the mmproj files beside the model or at its folder's top, the likeliest first."""
    own_folder = PurePosixPath(model.header.files[0]).parent
    folders = {own_folder, PurePosixPath()}
    names = snapshot.listing or [
        str(each / path.name) for each in folders for path in (snapshot.folder / each).glob("*")
    ]
    own_label = _file_label(model.path.name)

    def is_mmproj(path: PurePosixPath) -> bool:
        name = path.name.lower()
        is_near = path.parent in folders or snapshot.commit is not None
        return is_near and "mmproj" in name and name.endswith(".gguf") and name[0] != "."

    def misfit(name: str) -> tuple[bool, int, str]:
        ranks = (rank for rank, each in enumerate(_TYPES) if each in name.lower())
        return _file_label(name) != own_label, next(ranks, len(_TYPES)), name

    found = {split_names(name)[0] for name in names if is_mmproj(PurePosixPath(name))}
    return sorted(found - set(model.header.files), key=misfit)


def _open(snapshot: Snapshot, name: str) -> Gguf:
    """Of a file on the Hub, it reads only the header if it can. The rest comes with the weights."""
    names = split_names(name)
    header = None
    if snapshot.listing and name in snapshot.listing and not snapshot.holds(names):
        assert snapshot.gguf
        is_planning = not snapshot.holds(snapshot.gguf.files)
        header = remote_header(snapshot, name, is_needed=is_planning)
        if header is None:
            snapshot.fetch(names)
    return Gguf(snapshot.folder, header or read_local_headers(snapshot.folder, name))


def _with_tower(settings: Settings, files: ModelFiles, model: Gguf, mmproj: Gguf) -> ModelFiles:
    """Raises `StartupError` if the tower does not fit the model, or cannot be served."""
    from stoker.models.gguf.towers.registry import find_tower

    tower = find_tower(mmproj)
    tower.check_model(model)
    tower.tensors()
    config = files.config
    if not (files.config_location and config.get("vision_config")):
        text = config.get("text_config") or config
        config = tower.config(model.get("general.architecture", str), text)
        config = overridden(config, settings.hf_overrides, {})
    seeing = replace(
        files,
        config_text=json.dumps(config),
        mmproj=mmproj.header,
        image_settings_text=json.dumps(tower.image_settings()),
    )
    try:
        read_config_for_any_length(seeing)
    except StartupError as error:
        raise StartupError(str(error).removeprefix(f"{files.config_path}: ")) from None
    return seeing


def _has_same_name(model: Gguf, mmproj: Gguf) -> bool:
    """Older files state no name, and then only their files' names can tell."""
    own, other = (_letters(each.get("general.name", str, "")) for each in (model, mmproj))
    if own and other:
        return own == other
    return _is_named_after(model, mmproj.path.name)


def _is_named_after(model: Gguf, name: str) -> bool:
    """A part of the model's name will do, as in mmproj-model-f16-4B for gemma-3-4b-it-q4_0."""
    parts = _file_words(model.path.name)
    starts = ("".join(parts[first:]) for first in range(len(parts) + 1))
    return any(start.startswith(_file_label(name)) for start in starts)


def _shown_name(gguf: Gguf) -> str:
    return short_repr(gguf.get("general.name", str, "") or gguf.path.name, 200)


def _file_label(name: str) -> str:
    """Returns what a file's name says of its model: "gemma34bit" for mmproj-gemma-3-4b-it-f16."""
    return "".join(_file_words(name))


def _file_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _OTHER_WORDS.sub("", PurePosixPath(name).name.lower()))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
