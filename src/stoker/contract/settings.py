"""The engine's settings, shared by `stoker serve` and `LLM`."""

import os
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.lora import (
    DEFAULT_MAX_RANK,
    HIGHEST_RANK,
    MOST_SLOTS,
    read_image_adapter,
    read_lora_modules,
)
from stoker.contract.pooling import PoolerConfig, read_pooler_config
from stoker.contract.speculation import Speculation, read_speculation

Dtype = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
BACKENDS = ("auto", "native", "triton", "torch")
# Weights are mapped from their files in each but "dummy". "gguf" passes over safetensors files.
LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "runai_streamer", "gguf", "dummy")
ROUNDINGS = ("int8", "int4")  # `quantization` can do these to any checkpoint's 16-bit weights
QUANTIZATIONS = (
    "auto",
    *ROUNDINGS,
    "compressed-tensors",
    "modelopt",
    "mxfp4",
    "mxfp8",
    "awq",
    "gptq",
    "auto-round",
    "moe-wna16",
    "fp8",
    "exl3",
    "gguf",
)
# vLLM has several names for some methods, of which each picks a kernel or a variant.
QUANTIZATION_ALIASES = {
    "auto-awq": "awq",
    "auto-gptq": "gptq",
    "gpt-oss-mxfp4": "mxfp4",
    "inc": "auto-round",
    "none": "auto",
    **{f"modelopt-{variant}": "modelopt" for variant in ("fp4", "mxfp8", "int8", "mixed")},
    **{f"fp8-per-{unit}": "fp8" for unit in ("tensor", "channel", "block")},
}
CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla", "bfloat16", "float16")
LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")

PAGE_TOKENS = 16  # the tokens in one page of the KV cache, which is vLLM's block size
# These are the defaults of `max_num_batched_tokens`. A CPU reaches its best rate with few tokens,
# and a short step keeps other streams moving. A GPU needs many, to give each expert enough rows.
CPU_TOKEN_BUDGET = 512
GPU_TOKEN_BUDGET = 2048
MAX_PARALLEL_SIZE = 128  # for each kind of parallelism
DEFAULT_IMAGE_LIMIT = 999  # per prompt, as in vLLM
# `--structured-outputs-config` may set these keys, of which the first three change nothing.
_STRUCTURED_OUTPUTS_KEYS = (
    "backend",
    "disable_fallback",
    "disable_additional_properties",
    "disable_any_whitespace",
    "reasoning_parser",
)
# vLLM's older `--task` stands for a `--runner` and a `--convert`.
_TASKS = {
    "auto": ("auto", "auto"),
    "generate": ("generate", "auto"),
    "embed": ("pooling", "embed"),
    "embedding": ("pooling", "embed"),
    "classify": ("pooling", "classify"),
    "score": ("pooling", "auto"),
    "reward": ("pooling", "auto"),
}
_MEDIA_KINDS = {"image", "video", "audio"}

# The tables below stand in for `Literal` and `msgspec.Meta`. msgspec applies those only when it
# decodes, and its errors name neither the flag nor the values that are allowed.
_CHOICES: dict[str, tuple[str, ...]] = {
    "dtype": ("auto", *get_args(Dtype)),
    "backend": BACKENDS,
    "model_impl": ("auto", "vllm", "transformers"),  # The first two mean Stoker's own families.
    "runner": ("auto", "generate", "pooling", "draft"),  # "draft" is taken as "generate"
    "convert": ("auto", "none", "embed", "classify"),
    "task": tuple(_TASKS),
    "load_format": LOAD_FORMATS,
    "quantization": QUANTIZATIONS,
    "kv_cache_dtype": CACHE_DTYPES,
    "lora_dtype": ("auto", *get_args(Dtype)),
    "scheduling_policy": ("fcfs", "priority"),
    "logprobs_mode": LOGPROBS_MODES,
}
_INTEGER_RANGES = {
    "max_num_seqs": (1, 2**16),
    "max_num_batched_tokens": (1, 2**24),
    "seed": (-(2**63), 2**63 - 1),
    "max_model_len": (1, 2**30),
    "kv_cache_memory_bytes": (1, 2**60),
    "max_logprobs": (-1, 2**31),
    "tensor_parallel_size": (1, MAX_PARALLEL_SIZE),
    "decode_context_parallel_size": (1, MAX_PARALLEL_SIZE),
    "pipeline_parallel_size": (1, MAX_PARALLEL_SIZE),
    "data_parallel_size": (1, MAX_PARALLEL_SIZE),
    "max_loras": (1, MOST_SLOTS),
    "max_cpu_loras": (1, 2**31),
    "max_lora_rank": (1, HIGHEST_RANK),
    "max_expert_lora_rank": (1, HIGHEST_RANK),
}
_OPTIONAL_INTEGERS = (
    "max_num_batched_tokens",
    "max_model_len",
    "kv_cache_memory_bytes",
    "max_cpu_loras",
    "max_lora_rank",
    "max_expert_lora_rank",
)
_MAX_STEP_TIMEOUT = 10**9  # seconds
_CASE_INSENSITIVE = (*_CHOICES, "dcp_comm_backend", "distributed_executor_backend")
_SWITCHES = (
    "enforce_eager",
    "skip_kernel_check",
    "enable_prefix_caching",
    "enable_expert_parallel",
    "enable_return_routed_experts",
    "language_model_only",
    "enable_lora_embedding_modules",
)


class Settings(msgspec.Struct, kw_only=True):
    """Each field is the flag of the same name. A bad value raises `StartupError`."""

    model: str
    dtype: str = "auto"
    backend: str = "auto"  # triton if there is a GPU, and otherwise native
    model_impl: str = "auto"
    load_format: str = "auto"
    quantization: str = "auto"
    kv_cache_dtype: str = "auto"
    max_model_len: int | None = None  # None: the longest that the model and the cache allow
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None  # None: what suits the backend
    kv_cache_memory_bytes: int | None = None  # None: a share of the free memory
    enforce_eager: bool = False
    skip_kernel_check: bool = False
    async_scheduling: bool = True
    enable_prefix_caching: bool = True
    scheduling_policy: str = "fcfs"
    step_timeout: float = 120  # seconds without progress, after which a worker is replaced
    generation_config: str = "auto"
    seed: int = 0
    enable_step_profile: bool = False
    language_model_only: bool = False
    limit_mm_per_prompt: dict[str, Any] = {}
    speculative_config: dict[str, Any] = {}
    logprobs_mode: str = "raw_logprobs"
    enable_return_routed_experts: bool = False
    weight_cache: bool | None = None  # None: on, unless STOKER_NO_WEIGHT_CACHE is set
    weight_cache_dir: str | None = None  # None: STOKER_WEIGHT_CACHE_DIR, or the user's cache folder

    enable_lora: bool | None = None  # None: on if another setting names an adapter
    max_loras: int = 1  # the adapters in one step
    max_cpu_loras: int | None = None  # the idle adapters that a worker keeps; None: `max_loras`
    max_lora_rank: int | None = None  # None: the default, or that of an adapter given as the model
    max_expert_lora_rank: int | None = None  # None: `max_lora_rank`
    lora_dtype: str = "auto"
    lora_target_modules: list[str] = []
    enable_lora_embedding_modules: bool = True

    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False
    decode_context_parallel_size: int = 1
    dcp_comm_backend: str = "a2a"
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    distributed_executor_backend: str = "mp"
    gpu_memory_utilization: float | None = None  # a share of the GPU's memory, or of the host's

    # The rest concern only the front process.
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = None  # None: HF_TOKEN, or the token of `hf auth login`
    hf_config_path: str | None = None  # a folder or a Hub id, whose config replaces the model's
    mmproj: str | None = None  # a GGUF's vision tower; by default it is looked for beside it
    hf_overrides: dict[str, Any] = {}
    runner: str = "auto"  # whether the model generates or pools
    convert: str = "auto"  # what a generating model's hidden states are pooled for
    task: str = "auto"
    pooler_config: dict[str, Any] = {}
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    override_generation_config: dict[str, Any] = {}
    max_logprobs: int = 20  # -1: no limit
    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: dict[str, Any] = {}
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    reasoning_config: dict[str, Any] = {}
    structured_outputs_config: dict[str, Any] = {}
    weight_transfer_config: dict[str, Any] = {}
    allowed_local_media_path: str | None = None
    allowed_media_domains: list[str] = []
    lora_modules: list[str] = []
    default_mm_loras: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self._normalise_spellings()
        self._check_choices()
        self._check_numbers()
        self._check_parallelism()
        self._read_pooling_settings()
        self._normalise_paths_and_containers()
        self._read_parser_settings()
        self._read_lora_settings()
        _ = self.speculation  # raises for a bad `speculative_config`
        if self.weight_transfer_config:
            from stoker.contract.weight_transfer import read_weight_transfer

            read_weight_transfer(self.weight_transfer_config)
        self.limit_mm_per_prompt = _media_limits(self.limit_mm_per_prompt)
        if self.image_limit == 0:
            self.language_model_only = True
        if self.model_impl == "transformers":
            self._adapt_to_transformers()

    @property
    def image_limit(self) -> int:
        return int(self.limit_mm_per_prompt.get("image", DEFAULT_IMAGE_LIMIT))

    @property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config) if self.speculative_config else None

    @property
    def lora_rank(self) -> int:
        """The highest rank that an adapter may have."""
        return self.max_lora_rank or DEFAULT_MAX_RANK

    @property
    def asks_for_pooling(self) -> bool:
        return self.runner == "pooling" or self.convert in ("embed", "classify")

    @property
    def uses_weight_cache(self) -> bool:
        """Only the native backend has one. A flag overrules the variable."""
        if self.backend not in ("auto", "native") or self.model_impl == "transformers":
            return False
        if self.load_format == "dummy" or self.weight_cache is False:
            return False
        variable = os.environ.get("STOKER_NO_WEIGHT_CACHE", "").strip().lower()
        is_switched_off = variable in ("1", "true", "yes", "on")
        return bool(self.weight_cache or self.weight_cache_dir) or not is_switched_off

    @property
    def token_budget(self) -> int:
        """The most tokens in one step. A worker resolves the backend `auto` before it asks."""
        default = GPU_TOKEN_BUDGET if self.backend == "triton" else CPU_TOKEN_BUDGET
        return self.max_num_batched_tokens or default

    @property
    def ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def page_tokens(self) -> int:
        """The tokens in a scheduler's page, which spans one page of each context-parallel rank."""
        return PAGE_TOKENS * self.decode_context_parallel_size

    def _normalise_spellings(self) -> None:
        """Reduces the many forms that vLLM accepts for a value to one."""
        for name in _CASE_INSENSITIVE:
            setattr(self, name, str(getattr(self, name)).lower())
        for name in _SWITCHES:
            setattr(self, name, bool(getattr(self, name)))
        self.async_scheduling = self.async_scheduling is None or bool(self.async_scheduling)
        self.weight_cache = None if self.weight_cache is None else bool(self.weight_cache)
        self.model = str(self.model)
        self.generation_config = str(self.generation_config)
        for name in ("dtype", "lora_dtype"):
            dtype = getattr(self, name).removeprefix("torch.")
            setattr(self, name, DTYPE_ALIASES.get(dtype, dtype))
        # vLLM may name a kernel after the method, as in awq_marlin.
        method = self.quantization.removesuffix("_marlin").replace("_", "-")
        self.quantization = QUANTIZATION_ALIASES.get(method, method)
        self.hf_token = read_hf_token(self.hf_token)
        if self.max_model_len == -1:  # vLLM's spelling of "auto"
            self.max_model_len = None

    def _check_choices(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise StartupError(
                    f"{flag(name)} must be one of {', '.join(choices)}, not {short_repr(value)}"
                )

    def _check_numbers(self) -> None:
        for name, (low, high) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL_INTEGERS:
                continue
            if type(value) is not int or not low <= value <= high:
                raise StartupError(
                    f"{flag(name)} must be a whole number from {low} to {high}, "
                    f"not {short_repr(value)}"
                )
        if not _is_positive_number(self.step_timeout, at_most=_MAX_STEP_TIMEOUT):
            raise StartupError(
                f"--step-timeout must be above 0 and at most {_MAX_STEP_TIMEOUT} seconds, "
                f"not {short_repr(self.step_timeout)}"
            )
        share = self.gpu_memory_utilization
        if share is not None and not _is_positive_number(share, at_most=1):
            raise StartupError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {short_repr(share)}"
            )

    def _read_pooling_settings(self) -> None:
        runner, convert = _TASKS[self.task]
        self.runner = runner if self.runner == "auto" else self.runner
        self.convert = convert if self.convert == "auto" else self.convert
        if self.runner == "draft":
            self.runner = "generate"
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            raise StartupError(f"--convert {self.convert} needs --runner pooling")
        given: object = self.pooler_config
        if isinstance(given, PoolerConfig):
            self.pooler_config = msgspec.to_builtins(given)
        if isinstance(self.pooler_config, dict):  # Anything else is refused later.
            read_pooler_config(self.pooler_config)

    def _adapt_to_transformers(self) -> None:
        """transformers' Python runs in every step, and takes text alone on one rank."""
        self.enforce_eager = self.language_model_only = True
        speculation = self.speculation
        unsupported = {
            "tensor or pipeline parallelism": self.ranks > 1,
            "LoRA": self.enable_lora,
            "--quantization": self.quantization != "auto",
            "pooling": self.asks_for_pooling or self.pooler_config,
            "--load-format dummy": self.load_format == "dummy",
            "speculation other than ngram": speculation and speculation.method != "ngram",
        }
        for feature, is_asked_for in unsupported.items():
            if is_asked_for:
                raise StartupError(f"--model-impl transformers does not work with {feature}")

    def _check_parallelism(self) -> None:
        if self.dcp_comm_backend not in ("a2a", "ag_rs"):
            raise StartupError("--dcp-comm-backend must be a2a or ag_rs")
        if self.distributed_executor_backend not in ("mp", "uni", "ray"):  # "uni" is taken as "mp"
            raise StartupError("--distributed-executor-backend must be mp or ray")
        if self.tensor_parallel_size % self.decode_context_parallel_size:
            raise StartupError(
                f"--decode-context-parallel-size {self.decode_context_parallel_size} must divide "
                f"--tensor-parallel-size, which is {self.tensor_parallel_size}"
            )

    def _normalise_paths_and_containers(self) -> None:
        """Turns paths into strings, and refuses a dict or list that a worker could not be sent."""
        for field in msgspec.structs.fields(self):
            value = getattr(self, field.name)
            if field.type == str | None and value is not None:
                setattr(self, field.name, str(value))
            elif field.type in (dict[str, Any], list[str]):
                try:
                    data = msgspec.msgpack.encode(value, enc_hook=_encode_path)
                    value = msgspec.msgpack.decode(data, type=field.type)
                except (TypeError, ValueError, OverflowError) as error:
                    raise StartupError(f"{flag(field.name)} is invalid: {error}") from None
                setattr(self, field.name, value)
        # A worker may restart in another working directory. Each node expands `~` for itself.
        if self.weight_cache_dir and not self.weight_cache_dir.startswith("~"):
            self.weight_cache_dir = str(Path(self.weight_cache_dir).absolute())

    def _read_lora_settings(self) -> None:
        modules = read_lora_modules(self.lora_modules)
        names_adapters = bool(read_image_adapter(self.default_mm_loras) or modules)
        self.enable_lora = names_adapters if self.enable_lora is None else bool(self.enable_lora)
        if names_adapters and not self.enable_lora:
            raise StartupError("--lora-modules and --default-mm-loras need --enable-lora")
        if self.max_cpu_loras is not None and self.max_cpu_loras < self.max_loras:
            raise StartupError(
                f"--max-cpu-loras {self.max_cpu_loras} must be at least --max-loras, which is "
                f"{self.max_loras}"
            )
        if self.max_lora_rank and (self.max_expert_lora_rank or 0) > self.max_lora_rank:
            raise StartupError(
                f"--max-expert-lora-rank {self.max_expert_lora_rank} must be at most "
                f"--max-lora-rank, which is {self.max_lora_rank}"
            )

    def _read_parser_settings(self) -> None:
        structured = self.structured_outputs_config
        for name, value in structured.items():
            if value and name not in _STRUCTURED_OUTPUTS_KEYS:
                raise StartupError(
                    f"--structured-outputs-config: {short_repr(name)} is not supported"
                )
        if self.reasoning_parser == "auto":
            self.reasoning_parser = structured.get("reasoning_parser") or "auto"
        for name in ("tool_call_parser", "reasoning_parser", "chat_template_content_format"):
            setattr(self, name, str(getattr(self, name)).lower() or "none")
        if self.chat_template_content_format not in ("auto", "string", "openai"):
            raise StartupError("--chat-template-content-format must be auto, string or openai")


def _is_positive_number(value: Any, *, at_most: float) -> bool:
    return type(value) in (int, float) and 0 < value <= at_most


def _encode_path(value: object) -> str:
    if not isinstance(value, os.PathLike):
        raise TypeError(f"it cannot hold a {type(value).__name__}")
    return os.fsdecode(value)


def _media_limits(given: dict[str, Any]) -> dict[str, int]:
    """Returns the most items of each kind of media that one prompt may hold."""
    limits = {}
    for kind, limit in given.items():
        # vLLM also takes an object, with the count beside hints for its memory profiling.
        count = limit.get("count", DEFAULT_IMAGE_LIMIT) if isinstance(limit, dict) else limit
        if kind.lower() not in _MEDIA_KINDS or type(count) is not int or not 0 <= count < 2**31:
            raise StartupError(
                '--limit-mm-per-prompt takes counts like {"image": 8, "video": 0}, '
                f"not {short_repr(given)}"
            )
        limits[kind.lower()] = count
    return limits


def merged(old: Any, new: Any) -> Any:
    """Returns `old` updated with `new`, and does the same for the dicts nested in both."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


def flag(name: str) -> str:
    """Returns the command-line spelling of a setting's name."""
    return "--" + name.replace("_", "-")


def read_hf_token(given: object) -> str | None:
    """vLLM takes True for the Hub's own token. No message may show a token."""
    if given is None or isinstance(given, bool):
        return None
    # An HTTP client would refuse any other in a message that quotes it.
    if not isinstance(given, str) or not (given.isascii() and given.strip().isprintable()):
        raise StartupError("--hf-token must be one line of ASCII text")
    return given.strip() or None


def version() -> str:
    """Returns the installed version of Stoker."""
    from importlib import metadata  # too slow to import on every start

    return metadata.version("stoker")
