"""Reads `--speculative-config`, which has vLLM's key names."""

from typing import Annotated, Any, Literal

import msgspec

from stoker.contract.errors import StartupError, short_repr

MAX_DRAFT_TOKENS = 64
DEFAULT_DRAFT_TOKENS = {"ngram": 8, "mtp": 3, "draft_model": 4}  # by method
DEFAULT_PROMPT_LOOKUP_MIN = 2
DEFAULT_PROMPT_LOOKUP_MAX = 8
# Each of these flags is short for one key of the config.
SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
# These keys only choose how vLLM computes drafts, which cannot change a token.
IGNORED_KEYS = (
    "attention_backend",
    "code_revision",
    "disable_eagle_block_drop",
    "disable_padded_drafter_batch",
    "draft_load_config",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "index_share_for_mtp_iteration",
    "kv_cache_dtype",
    "max_model_len",
    "moe_backend",
    "num_speculative_tokens_per_batch_size",
    "disable_by_batch_size",
    "use_local_argmax_reduction",
)
# These values ask for what Stoker does anyway. Any other value of these keys is refused.
IGNORED_VALUES = {
    "parallel_drafting": (False,),
    "rejection_sample_method": ("standard", "block"),
    "use_heterogeneous_vocab": (False,),
}

Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFT_TOKENS)]


class Speculation(msgspec.Struct, forbid_unknown_fields=True):
    method: Literal["ngram", "mtp", "draft_model"]
    num_speculative_tokens: Length
    prompt_lookup_min: Length
    prompt_lookup_max: Length
    model: str = ""
    revision: str | None = None
    quantization: str = "auto"
    enable_adaptive_verification: bool = True


def read_speculation(config: dict[str, Any]) -> Speculation:
    """Returns the config with its defaults filled in, or raises `StartupError`."""
    normalised = {key.lower().replace("-", "_"): value for key, value in config.items()}
    given = {key: value for key, value in normalised.items() if not _is_ignored(key, value)}
    method = _read_method(given)
    given["method"] = method
    given.setdefault("num_speculative_tokens", DEFAULT_DRAFT_TOKENS[method])
    # If only one bound of the n-gram's length is given, the other is the same.
    lookup_min = given.get("prompt_lookup_max", DEFAULT_PROMPT_LOOKUP_MIN)
    lookup_max = given.get("prompt_lookup_min", DEFAULT_PROMPT_LOOKUP_MAX)
    given.setdefault("prompt_lookup_min", lookup_min)
    given.setdefault("prompt_lookup_max", lookup_max)
    try:
        speculation = msgspec.convert(given, Speculation, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"--speculative-config is invalid: {error}") from None
    if speculation.prompt_lookup_min > speculation.prompt_lookup_max:
        raise StartupError("--speculative-config: prompt_lookup_min exceeds prompt_lookup_max")
    if method == "draft_model" and not speculation.model:
        raise StartupError('--speculative-config: draft_model needs a "model", a Hub id or folder')
    return speculation


def _is_ignored(key: str, value: Any) -> bool:
    return value is None or key in IGNORED_KEYS or value in IGNORED_VALUES.get(key, ())


def _read_method(given: dict[str, Any]) -> str:
    """Returns the method under any of vLLM's spellings. Without one, `model` implies it."""
    model = str(given.get("model", "")).lower()
    implied = model if model in ("ngram", "[ngram]", "ngram_gpu", "") else "draft_model"
    method = str(given.get("method", implied)).strip(" []").lower().removesuffix("_gpu")
    if method.endswith("_mtp"):  # vLLM has such a name for each model family
        return "mtp"
    if method not in DEFAULT_DRAFT_TOKENS:
        message = f'--speculative-config needs a "method" of {", ".join(DEFAULT_DRAFT_TOKENS)}'
        raise StartupError(f"{message}, not {short_repr(method)}" if method else message)
    return method
