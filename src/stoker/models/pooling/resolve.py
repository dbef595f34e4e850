"""Decides whether a model pools and how, from its files and the flags, by vLLM's rules."""

from typing import Any

import msgspec
from msgspec.structs import replace

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json
from stoker.contract.model_files import MODULES_FILE, ModelFiles
from stoker.contract.pooling import PoolingModel, PoolingTask, read_pooler_config
from stoker.contract.settings import Settings
from stoker.models.config import ModelConfig
from stoker.models.encoder import EncoderConfig
from stoker.models.fields import Count, Json, without_nulls
from stoker.models.gguf.pooling import read_gguf_pipeline
from stoker.models.pooling.classifiers import ClassifierFields, find_tokens
from stoker.models.pooling.sentence_transformers import (
    Module,
    Pipeline,
    TextSettings,
    read_modules,
    read_pipeline,
    read_text_settings,
    warn_of_unfollowed_settings,
)
from stoker.models.registry import pooling_suffix
from stoker.weights.hub import Snapshot

# These are trained for any `dimensions`, as their model cards say and their configs do not.
_MATRYOSHKA_BY_NAME = ("qwen3-embedding",)


class _EmbedderFields(msgspec.Struct):
    """The fields of config.json that vLLM reads for an embedder."""

    is_matryoshka: bool | None = None
    matryoshka_dimensions: tuple[Count, ...] = ()
    task_instructions: dict[str, str] = {}


def resolve_pooling(
    settings: Settings, snapshot: Snapshot, files: ModelFiles, config: ModelConfig
) -> PoolingModel | None:
    """Returns None for a model that generates. `files` must know its tokenizer's location."""
    suffix = pooling_suffix(files.config)
    if settings.runner == "generate":
        if config.is_encoder or suffix.endswith("Classification"):
            raise StartupError("this model cannot generate text; leave out --runner generate")
        return None
    modules = [] if files.is_lone_config else read_modules(files.folder)
    stated = read_gguf_pipeline(files) if files.gguf else Pipeline()
    has_pooling = _has_pooling(modules) or stated.pooling or stated.classifier_tokens
    if not (config.is_encoder or suffix or settings.asks_for_pooling or has_pooling):
        if settings.pooler_config:
            raise StartupError("--pooler-config needs a pooling model; add --runner pooling")
        return None
    if settings.speculation:
        raise StartupError("a pooling model generates nothing, so it takes no --speculative-config")

    pipeline = stated if files.gguf else read_pipeline(snapshot, modules)
    text = read_text_settings(files.folder) if modules else TextSettings()
    has_classifier = suffix.endswith("Classification") or bool(pipeline.classifier_tokens)
    has_classifier = has_classifier or bool(files.config.get("classifier_from_token"))
    try:
        if settings.convert == "classify" or (has_classifier and settings.convert != "embed"):
            model = _classifier(files, config, suffix, pipeline, text)
        else:
            model = _embedder(files, config, pipeline, text)
    except msgspec.ValidationError as error:
        raise StartupError(f"{files.config_path}: {error}") from None
    warn_of_unfollowed_settings(text, is_embedder=not model.is_classifier)
    prompts = model.prompts or {name: prompt or "" for name, prompt in text.prompts.items()}
    if text.default_prompt_name not in (None, *prompts):
        name = short_repr(text.default_prompt_name)
        raise StartupError(f"the model's default_prompt_name {name} is not one of its prompts")
    is_limited = config.is_encoder or bool(modules)
    model = replace(
        model,
        is_encoder=config.is_encoder,
        num_token_types=config.num_token_types if isinstance(config, EncoderConfig) else 0,
        prompts=prompts,
        default_prompt_name=text.default_prompt_name,
        max_seq_length=text.max_seq_length or (_tokenizer_limit(files) if is_limited else None),
        do_lower_case=text.do_lower_case,
    )
    return _with_pooler_config(model, settings.pooler_config, text.truncate_dim)


def _has_pooling(modules: list[Module]) -> bool:
    return any(module.kind == "Pooling" for module in modules)


def _embedder(
    files: ModelFiles, config: ModelConfig, pipeline: Pipeline, text: TextSettings
) -> PoolingModel:
    fields = msgspec.convert(without_nulls(files.config), _EmbedderFields, strict=False)
    width = config.hidden_size
    for dense in pipeline.dense_modules:
        if dense.in_features != width:
            raise StartupError(
                f"{files.folder / MODULES_FILE}: {dense.path} takes {dense.in_features} values, "
                f"but the module before it gives {width}"
            )
        width = dense.out_features
    is_matryoshka = fields.is_matryoshka
    if is_matryoshka is None:
        is_matryoshka = any(name in files.name.lower() for name in _MATRYOSHKA_BY_NAME)
    return PoolingModel(
        tasks=("embed", "token_embed"),
        sequence_pooling=pipeline.pooling or ("CLS" if config.is_encoder else "LAST"),
        use_activation=pipeline.normalises or pipeline.pooling is None,
        embedding_size=width,
        dense_modules=pipeline.dense_modules,
        is_matryoshka=bool(is_matryoshka or fields.matryoshka_dimensions or text.truncate_dim),
        matryoshka_dimensions=fields.matryoshka_dimensions,
        prompts=fields.task_instructions,
        include_prompt=pipeline.include_prompt,
    )


def _classifier(
    files: ModelFiles, config: ModelConfig, suffix: str, pipeline: Pipeline, text: TextSettings
) -> PoolingModel:
    fields = ClassifierFields.read(files.config)
    tokens = pipeline.classifier_tokens
    labels = fields.labels(1 if tokens else None)
    if fields.classifier_from_token:
        tokens = find_tokens(files.tokenizer_path, fields.classifier_from_token)
        labels = fields.labels(1 if fields.method == "from_2_way_softmax" else len(tokens))
    if tokens and config.is_encoder:
        raise StartupError("only a decoder can take its classes from tokens")
    if max(tokens, default=0) >= config.vocab_size:
        raise StartupError(f"the classifier's token {max(tokens)} is outside the vocabulary")

    tasks: tuple[PoolingTask, ...] = ("classify", "token_classify")
    if suffix == "ForTokenClassification":
        tasks = ("token_classify",)
    elif config.is_encoder:  # Its head was trained on one row of each input, and fits no other.
        tasks = ("classify",)
    pooling = config.classifier_pooling_type if isinstance(config, EncoderConfig) else "LAST"
    return PoolingModel(
        tasks=tasks,
        sequence_pooling=pooling,
        labels=labels,
        score_activation=fields.activation(len(labels), text.activation_fn),
        classifier_tokens=tokens,
        use_sep_token=not tokens if fields.use_sep_token is None else fields.use_sep_token,
    )


def _tokenizer_limit(files: ModelFiles) -> int | None:
    """Returns the tokenizer's `model_max_length`. A tokenizer without a limit states 1e30."""
    if files.is_lone_config:
        return None
    tokenizer: Json = read_json(files.tokenizer_path / "tokenizer_config.json", optional=True)
    limit = tokenizer.get("model_max_length")
    return limit if type(limit) is int and 0 < limit < 2**31 else None


def _with_pooler_config(
    model: PoolingModel, given: dict[str, Any], default_dimensions: int | None
) -> PoolingModel:
    config = read_pooler_config(given)
    task = config.task or model.task
    if task not in model.tasks:
        raise StartupError(
            f"--pooler-config: this model has no task {task}, only {' and '.join(model.tasks)}"
        )
    for_the_other_kind = ("logit_mean", "logit_sigma")
    if model.is_classifier:
        for_the_other_kind = ("dimensions", "enable_chunked_processing")
    else:
        config.dimensions = config.dimensions or default_dimensions
    for name in for_the_other_kind:
        if getattr(config, name):
            raise StartupError(f"--pooler-config: {name} does not apply to the task {task}")
    if config.dimensions and (reason := model.why_not_dimensions(config.dimensions)):
        raise StartupError(f"--pooler-config: {reason}")
    if config.tok_pooling_type != "STEP":
        for name in ("step_tag_id", "returned_token_ids"):
            if getattr(config, name) is not None:
                raise StartupError(f"--pooler-config: {name} needs the pooling_type STEP")
    if max(config.returned_token_ids or [0]) >= model.width:
        raise StartupError(f"--pooler-config: returned_token_ids must be below {model.width}")
    use_activation = config.use_activation
    return replace(
        model,
        tasks=(task, *(other for other in model.tasks if other != task)),
        config=config,
        sequence_pooling=config.seq_pooling_type or model.sequence_pooling,
        token_pooling=config.tok_pooling_type or model.token_pooling,
        use_activation=model.use_activation if use_activation is None else use_activation,
    )
