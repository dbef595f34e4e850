"""What `--speculative-config` asks for, under vLLM's key names."""

from typing import Annotated, Any, Literal

import msgspec

from stoker.contract.errors import StartupError, short_repr

MOST_TOKENS = 64
USUAL_TOKENS = {"ngram": 8, "mtp": 3, "draft_model": 4}
USUAL_MATCH = 2, 8
# These settings each stand for one key.
SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
# These only choose how vLLM computes drafts, which cannot change a token.
SPEED_KEYS = (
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
# With these values, these ask for nothing that is not so already.
USUAL_VALUES = {
    "parallel_drafting": (False,),
    "rejection_sample_method": ("standard", "block"),
    "use_heterogeneous_vocab": (False,),
}

Length = Annotated[int, msgspec.Meta(ge=1, le=MOST_TOKENS)]


class Speculation(msgspec.Struct, forbid_unknown_fields=True):
    method: Literal["ngram", "mtp", "draft_model"]
    num_speculative_tokens: Length
    prompt_lookup_min: Length
    prompt_lookup_max: Length
    model: str = ""
    revision: str | None = None
    quantization: str = "auto"
    enable_adaptive_verification: bool = True


def read_speculation(stated: dict[str, Any]) -> Speculation:
    given = {key.lower().replace("-", "_"): each for key, each in stated.items()}
    given = {
        key: each
        for key, each in given.items()
        if key not in SPEED_KEYS and each not in (None, *USUAL_VALUES.get(key, ()))
    }
    method = given["method"] = _method(given)
    given.setdefault("num_speculative_tokens", USUAL_TOKENS[method])
    low, high = given.get("prompt_lookup_min"), given.get("prompt_lookup_max")
    given.setdefault("prompt_lookup_min", USUAL_MATCH[0] if high is None else high)
    given.setdefault("prompt_lookup_max", USUAL_MATCH[1] if low is None else low)
    try:
        speculation = msgspec.convert(given, Speculation, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"--speculative-config is invalid: {error}") from None
    if speculation.prompt_lookup_min > speculation.prompt_lookup_max:
        raise StartupError("--speculative-config: prompt_lookup_min exceeds prompt_lookup_max")
    if method == "draft_model" and not speculation.model:
        raise StartupError('--speculative-config: draft_model needs a "model", a Hub id or folder')
    return speculation


def _method(given: dict[str, Any]) -> str:
    model = str(given.get("model", "")).lower()
    implied = model if model in ("ngram", "[ngram]", "ngram_gpu", "") else "draft_model"
    method = str(given.get("method", implied)).strip(" []").lower().removesuffix("_gpu")
    method = "mtp" if method.endswith("_mtp") else method  # vLLM has a name for each family
    if method not in USUAL_TOKENS:
        raise StartupError(
            f'--speculative-config needs a "method" of {", ".join(USUAL_TOKENS)}'
            + f", not {short_repr(method)}" * bool(method)
        )
    return method
