"""Makes the `ModelFiles` that every process reads: one commit, with the overrides applied.

Whatever the small files rule out is refused before any weights download. The front calls this, so
nothing here may import NumPy.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stoker.contract.errors import StartupError
from stoker.contract.files import read_json, read_text, user_path
from stoker.contract.model_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    MODULES_FILE,
    TIKTOKEN_FILE,
    TOKENIZER_FILE,
    WORDPIECE_FILE,
    ModelFiles,
    find_tokenizer_file,
    stamp_files,
)
from stoker.contract.settings import Settings
from stoker.models.config import ModelConfig
from stoker.models.overrides import overridden
from stoker.models.registry import (
    check_draft_config,
    find_architecture,
    pooling_suffix,
    read_config,
    read_config_for_any_length,
)
from stoker.weights.hub import (
    AbsentFileError,
    Snapshot,
    find_cached,
    find_snapshot,
    local_folder,
    names_gguf,
)
from stoker.weights.index import INDEX_FILE
from stoker.weights.modelopt_config import MODELOPT_FILE, read_modelopt_file
from stoker.weights.quant_config import read_rules, stated_quantisation

log = logging.getLogger("stoker")


def resolve(settings: Settings, *, needs_tokenizer: bool = True) -> ModelFiles:
    """Downloads the model and any draft model. Under `--load-format dummy` there are no shards."""
    has_weights = settings.load_format != "dummy"
    snapshot = find_model(settings, for_weights=has_weights)
    files = read_small_files(settings, snapshot)
    if needs_tokenizer:
        if snapshot.gguf:  # Its first file has the tokenizer, which even random weights need.
            snapshot.fetch(snapshot.gguf.files[:1])
        check_has_tokenizer(files)
    speculation = settings.speculation
    if speculation and speculation.method == "draft_model":
        with errors_name_the_draft():
            found = find_model(draft_settings(settings), for_weights=True)
            draft = read_small_files(draft_settings(settings), found)
            check_draft_files(draft, files)
            files = replace(files, draft=_with_weights(draft, found, mtp=False))
    return _with_weights(files, snapshot, mtp=needs_mtp(settings)) if has_weights else files


def resolve_without_weights(settings: Settings) -> tuple[Snapshot, ModelFiles]:
    """The model is a Hub id, a folder, or a config file under any name."""
    path = user_path(settings.model)
    if path.suffix.lower() == ".json":
        snapshot = Snapshot(settings.model, path.absolute().parent)
        return snapshot, read_small_files(settings, snapshot, path.name)
    snapshot = find_model(settings, for_weights=False)
    return snapshot, read_small_files(settings, snapshot)


def find_model(settings: Settings, *, for_weights: bool) -> Snapshot:
    cache = download_folder(settings)
    name = settings.model
    if "gguf" in (settings.load_format, settings.quantization) or names_gguf(name):
        from stoker.models.gguf.resolve import find_gguf_model

        return find_gguf_model(settings, cache, download=for_weights)

    def if_gguf(snapshot: Snapshot | None) -> Snapshot | None:
        """Without a snapshot, the Hub is asked what the repository has."""
        if snapshot and not snapshot.has_only_gguf:
            return None
        from stoker.models.gguf.resolve import guess_gguf_model

        return guess_gguf_model(settings, cache, download=for_weights)

    cached = None if local_folder(name) else find_cached(name, settings.revision, cache)
    if cached and (gguf := if_gguf(cached)):
        return gguf
    try:
        snapshot = find_snapshot(
            name, settings.revision, cache, for_weights=for_weights, token=settings.hf_token
        )
    except AbsentFileError:  # A repository of GGUFs need have no config.json.
        if gguf := if_gguf(None):
            return gguf
        raise
    return if_gguf(snapshot) or snapshot


def read_small_files(
    settings: Settings, snapshot: Snapshot, config_name: str = CONFIG_FILE
) -> ModelFiles:
    """Reads all but the weights and the draft model, and refuses a config that cannot be served."""
    if snapshot.gguf:
        config_name = snapshot.gguf.files[0]
    config_folder = _find_config_folder(settings)
    stored = _stored_config(snapshot, config_name, config_folder)
    architecture = find_architecture(stored | settings.hf_overrides)
    restated = architecture.restated_fields if architecture else {}
    config = overridden(stored, settings.hf_overrides, restated)
    try:
        config_text = json.dumps(config)
    except TypeError as error:
        raise StartupError(f"--hf-overrides is invalid: {error}") from None
    files = ModelFiles(
        name=settings.model,
        location=str(snapshot.folder),
        config_text=config_text,
        config_name=config_name,
        config_location=str(config_folder) if config_folder else None,
        gguf=snapshot.gguf,
        language_model_only=settings.language_model_only,
        commit=snapshot.commit,
        cache=snapshot.cache,
    )
    has_tokenizer = snapshot.gguf or find_tokenizer_file(snapshot.folder)
    if not has_tokenizer and snapshot.lacks([WORDPIECE_FILE]):
        snapshot.fetch([WORDPIECE_FILE])
    files = replace(files, tokenizer_location=_find_tokenizer(settings, snapshot))
    if settings.model_impl == "transformers":
        _check_for_transformers(files)
        return files
    text_config = read_config_for_any_length(replace(files, language_model_only=True))
    if _may_pool(settings, files, text_config):
        from stoker.models.pooling.resolve import resolve_pooling

        files = replace(files, pooling=resolve_pooling(settings, snapshot, files, text_config))
    if settings.mmproj and not files.gguf:
        raise StartupError("--mmproj is only for a GGUF, which this model is not")
    if files.gguf and not files.language_model_only and not files.pooling:
        from stoker.models.gguf.mmproj import with_mmproj

        files = with_mmproj(settings, snapshot, files)
    elif reason := _why_tower_is_left_out(files, text_config):
        files = replace(files, language_model_only=True, why_no_images=reason)
    if read_config(files, settings.max_model_len).vision:
        files = replace(files, image_settings_text=json.dumps(files.image_settings()))
    return files


def _find_config_folder(settings: Settings) -> Path | None:
    """Resolves `--hf-config-path`. `--revision` is the model's, so it does not apply."""
    if not settings.hf_config_path:
        return None
    name = str(settings.hf_config_path)
    path = user_path(name)
    if path.name == CONFIG_FILE and path.is_file():
        return path.absolute().parent
    patterns = [CONFIG_FILE, GENERATION_FILE]
    cache = download_folder(settings)
    try:
        return find_snapshot(name, None, cache, patterns=patterns, token=settings.hf_token).folder
    except StartupError as error:
        raise StartupError(f"--hf-config-path: {error}") from None


def _stored_config(snapshot: Snapshot, name: str, config_folder: Path | None) -> dict[str, Any]:
    """Returns config.json, or what stands for it, before any override."""
    if snapshot.gguf:
        from stoker.models.gguf.resolve import gguf_config, without_quantisation

        if config_folder:
            return without_quantisation(read_json(config_folder / CONFIG_FILE))
        return gguf_config(snapshot)
    stored = read_json(config_folder / CONFIG_FILE if config_folder else snapshot.folder / name)
    if name == CONFIG_FILE and (modelopt := _modelopt_config(snapshot.folder, stored)):
        stored["quantization_config"] = modelopt
    return stored


def _modelopt_config(folder: Path, stored: dict[str, Any]) -> dict[str, Any] | None:
    """Unless config.json states a quantisation, a file that cannot be used may be a leftover.

    The tensors then decide: floats are served, and an unknown format fails their check.
    """
    if stated := stated_quantisation(stored):
        return read_modelopt_file(folder, stated)
    try:
        modelopt = read_modelopt_file(folder, None)
        read_rules(modelopt)
    except StartupError as error:
        log.warning("Ignoring %s: %s", MODELOPT_FILE, error)
        return None
    return modelopt


def _may_pool(settings: Settings, files: ModelFiles, config: ModelConfig) -> bool:
    """Is false for an ordinary language model, whose start then imports nothing of pooling."""
    is_asked = settings.asks_for_pooling or settings.pooler_config
    has_modules = (files.folder / MODULES_FILE).exists()
    keys = files.gguf.metadata if files.gguf else ()
    is_stated = has_modules or any(key.endswith(".pooling_type") for key in keys)
    return bool(is_asked or is_stated or config.is_encoder or pooling_suffix(files.config))


def _why_tower_is_left_out(files: ModelFiles, text_config: ModelConfig) -> str | None:
    """Returns why a tower goes unused, such as a fault in the settings of an optional one."""
    vision = text_config.vision_class
    if files.language_model_only or vision is None:
        return None
    if files.pooling:
        return "pooling takes only text"
    if not vision.is_optional:
        return None
    try:
        read_config_for_any_length(files)
    except StartupError as error:
        # A client sees the reason, and has no use for this machine's paths.
        return str(error).replace(f"{files.folder}/", "")
    # A config without a checkpoint is being planned for, and would come with a processor.
    is_checkpoint = files.commit is not None or any(files.folder.glob("*.safetensors"))
    if is_checkpoint and not files.is_lone_config and not files.image_settings():
        return "the checkpoint has no preprocessor_config.json"
    return None


def _check_for_transformers(files: ModelFiles) -> None:
    """The worker makes the other checks, since only it imports transformers."""
    if not (find_spec("transformers") and find_spec("torch")):
        raise StartupError("--model-impl transformers needs `pip install 'stoker[transformers]'`")
    if stated_quantisation(files.config):
        raise StartupError("--model-impl transformers serves no quantised checkpoint")


def on_this_node(files: ModelFiles) -> ModelFiles:
    """Returns a cluster node's copy of the front's files, fetched at the same commit if need be."""
    names = list(files.stamps)
    folder = files.folder
    if files.commit and files.gguf:
        from stoker.models.gguf.resolve import fetch_gguf

        folder = folder if all((folder / name).exists() for name in names) else fetch_gguf(files)
    elif files.commit and not all((folder / name).exists() for name in (CONFIG_FILE, *names)):
        snapshot = find_snapshot(files.name, files.commit, files.cache)
        snapshot.fetch(names)
        folder = snapshot.folder
    stamps = stamp_files(folder, names)
    for name, stamp in stamps.items():
        if not stamp.has_same_content(files.stamps[name]):
            raise StartupError(
                f"{folder / name} differs from the file that the server started with"
            )
    draft = on_this_node(files.draft) if files.draft else None
    return replace(files, location=str(folder), stamps=stamps, draft=draft)


def download_folder(settings: Settings) -> str | None:
    return str(user_path(settings.download_dir).absolute()) if settings.download_dir else None


def needs_mtp(settings: Settings) -> bool:
    return settings.speculation is not None and settings.speculation.method == "mtp"


def draft_settings(settings: Settings) -> Settings:
    """Returns settings that find the draft model.

    They leave out `max_model_len`, so the draft's own context limit is not checked against it.
    """
    speculation = settings.speculation
    assert speculation is not None
    return Settings(
        model=speculation.model,
        revision=speculation.revision,
        runner="generate",
        download_dir=settings.download_dir,
        hf_token=settings.hf_token,
        language_model_only=settings.language_model_only,
    )


@contextlib.contextmanager
def errors_name_the_draft() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--speculative-config draft_model: {error}") from None


def check_has_tokenizer(files: ModelFiles) -> None:
    folder = files.tokenizer_path
    if not folder.is_file() and find_tokenizer_file(folder) is None:
        raise StartupError(
            f"{folder} has no tokenizer.json, and the only other formats read are Kimi's "
            f"{TIKTOKEN_FILE} and BERT's {WORDPIECE_FILE}"
        )


def check_draft_files(draft: ModelFiles, model: ModelFiles) -> None:
    check_draft_config(read_config_for_any_length(draft), read_config_for_any_length(model))
    own_format, own = _vocabulary_file(draft.tokenizer_path)
    models_format, models = _vocabulary_file(model.tokenizer_path)
    if not own or not models or own_format != models_format:
        return
    if _vocabulary(own_format, own) != _vocabulary(models_format, models):
        raise StartupError(f"the vocabulary in {own} is not the model's")


def _find_tokenizer(settings: Settings, model: Snapshot) -> str | None:
    """As in vLLM, the tokenizer's name and its revision each default to the model's."""
    name = settings.tokenizer or settings.model
    revision = settings.tokenizer_revision or settings.revision
    if (name, revision) == (settings.model, settings.revision):
        return None
    if name == settings.model and model.commit is None:  # A folder has no revisions.
        return None
    return str(find_tokenizer_path(name, revision, download_folder(settings), settings.hf_token))


def find_tokenizer_path(
    name: str, revision: str | None, cache: str | None, token: str | None
) -> Path:
    """Resolves a folder or a Hub id, which need hold no model, or the name of a GGUF."""

    def in_gguf() -> Path:
        from stoker.weights.gguf.locate import HubOptions, find_gguf

        options = HubOptions(revision, cache, token, is_guess=not names_gguf(name))
        found = find_gguf(name, options, download=True)
        return found.folder / found.shards()[0]

    if names_gguf(name):
        return in_gguf()
    try:
        found = find_snapshot(name, revision, cache, required=TOKENIZER_FILE, token=token)
    except StartupError:
        for other in (TIKTOKEN_FILE, WORDPIECE_FILE):
            with contextlib.suppress(StartupError):
                return find_snapshot(name, revision, cache, required=other, token=token).folder
        with contextlib.suppress(StartupError):
            return in_gguf()
        raise
    has_only_gguf = find_tokenizer_file(found.folder) is None and found.has_only_gguf
    return in_gguf() if has_only_gguf else found.folder


def _with_weights(files: ModelFiles, snapshot: Snapshot, *, mtp: bool) -> ModelFiles:
    shards = [*snapshot.shards(mtp=mtp), *(files.mmproj.files if files.mmproj else ())]
    weight_files = [*shards, *(dense.weights_file for dense in files.dense_modules)]
    snapshot.fetch(weight_files)
    stamped = [*weight_files, INDEX_FILE] if snapshot.holds([INDEX_FILE]) else weight_files
    return replace(files, shards=shards, stamps=stamp_files(snapshot.folder, stamped))


def _vocabulary_file(tokenizer_path: Path) -> tuple[str, Path | None]:
    """Returns the name of the vocabulary's format, and its file if there is one."""
    if tokenizer_path.is_file():
        return "GGUF", tokenizer_path
    path = find_tokenizer_file(tokenizer_path)
    return (path.name if path else ""), path


def _vocabulary(format_name: str, path: Path) -> Any:
    """Returns the vocabulary without its added tokens, which fine-tunes often rename."""
    if format_name == "GGUF":
        from stoker.models.gguf.resolve import ordinary_tokens

        return ordinary_tokens(path)
    if format_name != TOKENIZER_FILE:
        return read_text(path).split()
    model = read_json(path).get("model")
    return model.get("vocab") if isinstance(model, dict) else None
