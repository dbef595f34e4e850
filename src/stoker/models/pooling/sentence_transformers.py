"""Reads the files in which sentence-transformers describes what follows a transformer."""

import logging
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json, read_json_value
from stoker.contract.model_files import (
    CONFIG_FILE,
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
    SENTENCE_LENGTH_FILE,
)
from stoker.contract.pooling import DenseActivation, DenseModule, SequencePooling
from stoker.models.fields import Count, CountOrZero, Json, without_nulls
from stoker.weights.hub import Snapshot

T = TypeVar("T")

log = logging.getLogger("stoker")

# Each mode has a name, and in older files a switch.
_POOLING_MODES: dict[str, tuple[str, SequencePooling]] = {
    "cls": ("pooling_mode_cls_token", "CLS"),
    "max": ("pooling_mode_max_tokens", "MAX"),
    "mean": ("pooling_mode_mean_tokens", "MEAN"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "MEAN_SQRT_LEN"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "WEIGHTED_MEAN"),
    "lasttoken": ("pooling_mode_lasttoken", "LAST"),
}
_DENSE_ACTIVATIONS: dict[str, DenseActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
}
# This has each module that is implemented, with those that it may follow.
_MAY_FOLLOW = {
    "Transformer": ("",),
    "Pooling": ("Transformer",),
    "Dense": ("Pooling", "Dense"),
    "Normalize": ("Pooling", "Dense", "Normalize"),
    "LogitScore": ("Transformer",),
}
_POOLED = "sentence_embedding"  # what the library calls the value that passes between modules


class Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name. The library has moved its classes between packages over time."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type


class _DenseFile(msgspec.Struct):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    module_input_name: str = _POOLED
    module_output_name: str = _POOLED


class _LogitScoreFile(msgspec.Struct):
    true_token_id: CountOrZero
    false_token_id: CountOrZero | None = None


class _PoolingFile(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class TextSettings(msgspec.Struct):
    """The fields of the two files that say how a text becomes an input, and a logit a score."""

    max_seq_length: Count | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Count | None = None
    # These are not followed, and are read only to say so.
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] = {}
    query_length: int | None = None
    document_length: int | None = None


class Pipeline(msgspec.Struct):
    """What the modules after the transformer do."""

    pooling: SequencePooling | None = None
    include_prompt: bool = True
    dense_modules: tuple[DenseModule, ...] = ()
    normalises: bool = False
    classifier_tokens: tuple[int, ...] = ()  # as in `PoolingModel`


def read_modules(folder: Path) -> list[Module]:
    """Returns the entries of modules.json, or none if there is no such file."""
    path = folder / MODULES_FILE
    return _convert(read_json_value(path), list[Module], path) if path.exists() else []


def read_text_settings(folder: Path) -> TextSettings:
    fields: Json = {}
    for name in (SENTENCE_LENGTH_FILE, SENTENCE_CONFIG_FILE):
        fields |= _read_fields(folder / name, optional=True)
        settings = _convert(fields, TextSettings, folder / name)
    return settings


def warn_of_unfollowed_settings(text: TextSettings, *, is_embedder: bool) -> None:
    """Warns where sentence-transformers would make other tokens of a text than vLLM and Stoker."""
    if is_embedder and "message" in text.modality_config:
        log.warning(
            "sentence-transformers puts this model's texts through its chat template. To get the "
            "same vectors, send each text in messages, and not as a plain input."
        )
    names = ("processing_kwargs", "query_length", "document_length")
    if stated := [name for name in names if getattr(text, name)]:
        log.warning(
            "%s sets %s, which Stoker ignores, so results may differ from sentence-transformers'.",
            SENTENCE_LENGTH_FILE,
            " and ".join(stated),
        )


def read_pipeline(snapshot: Snapshot, modules: list[Module]) -> Pipeline:
    """Downloads and reads the modules' configs, and refuses by name what is not implemented."""
    modules = [module for module in modules if module.kind != "Dropout"]  # It acts in training.
    _check_modules(modules, snapshot.folder / MODULES_FILE)
    configured = [module for module in modules if module.kind not in ("Transformer", "Normalize")]
    names = [f"{module.path}/{CONFIG_FILE}" for module in configured]
    snapshot.fetch(names)
    pipeline = Pipeline(normalises=any(module.kind == "Normalize" for module in modules))
    for module, name in zip(configured, names, strict=True):
        path = snapshot.folder / name
        fields = _read_fields(path)
        if module.kind == "Pooling":
            pipeline.pooling, pipeline.include_prompt = _read_pooling(fields, path)
        elif module.kind == "Dense":
            pipeline.dense_modules += (_read_dense(module, fields, path),)
        else:
            score = _convert(fields, _LogitScoreFile, path)
            tokens = score.false_token_id, score.true_token_id
            pipeline.classifier_tokens = tuple(token for token in tokens if token is not None)
    return pipeline


def torch_class_name(path: str) -> str:
    """Returns "Tanh" for "torch.nn.modules.activation.Tanh", and any other library's path whole."""
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else path


def _check_modules(modules: list[Module], path: Path) -> None:
    previous = ""
    for module in modules:
        if module.kind not in _MAY_FOLLOW:
            raise StartupError(
                f"{path}: the module {short_repr(module.type, 120)} is not implemented, only "
                f"sentence-transformers' {', '.join(_MAY_FOLLOW)}"
            )
        if previous not in _MAY_FOLLOW[module.kind]:
            place = f"after {previous}" if previous else "as the first module"
            raise StartupError(f"{path}: {module.kind} {place} is not implemented")
        previous = module.kind
        folder = PurePosixPath(module.path)
        if module.kind == "Transformer" and folder.parts:
            raise StartupError(f"{path}: a Transformer in a folder of its own is not implemented")
        is_outside = folder.is_absolute() or ".." in folder.parts or "\0" in module.path
        if is_outside or not (folder.parts or module.kind in ("Transformer", "Normalize")):
            raise StartupError(
                f"{path}: the path {short_repr(module.path)} is not a folder within the model's"
            )
        module.path = str(folder)


def _read_pooling(fields: Json, path: Path) -> tuple[SequencePooling, bool]:
    file = _convert(fields, _PoolingFile, path)
    switched_on = [mode for mode, (switch, _) in _POOLING_MODES.items() if fields.get(switch)]
    stated = file.pooling_mode or switched_on or "mean"
    modes = [stated] if isinstance(stated, str) else stated
    if len(modes) > 1 or modes[0].lower() not in _POOLING_MODES:
        raise StartupError(
            f"{path}: the pooling mode {short_repr(' and '.join(modes))} is not implemented, only "
            f"one of {', '.join(_POOLING_MODES)}"
        )
    return _POOLING_MODES[modes[0].lower()][1], file.include_prompt


def _read_dense(module: Module, fields: Json, path: Path) -> DenseModule:
    file = _convert(fields, _DenseFile, path)
    activation = _DENSE_ACTIVATIONS.get(torch_class_name(file.activation_function))
    is_implemented = {
        "activation_function": activation is not None,
        "use_residual": not file.use_residual,
        "module_input_name": file.module_input_name == _POOLED,
        "module_output_name": file.module_output_name == _POOLED,
    }
    for name, is_fine in is_implemented.items():
        if not is_fine:
            raise StartupError(f"{path}: {name} {short_repr(fields[name])} is not implemented")
    return DenseModule(
        path=module.path,
        in_features=file.in_features,
        out_features=file.out_features,
        bias=file.bias,
        activation=activation or "identity",
    )


def _read_fields(path: Path, *, optional: bool = False) -> Json:
    return without_nulls(read_json(path, optional=optional))


def _convert(value: Any, kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {error}") from None
