"""The engine's settings, shared by `stoker serve` and `LLM`."""

import os
from typing import Any, Literal, get_args

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.speculation import Speculation, read_speculation

Dtype = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
BACKENDS = ("auto", "native", "triton", "torch")
# All but the last mean the same: weights are mapped from safetensors files.
LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "runai_streamer", "dummy")
ROUNDINGS = ("int8", "int4")  # what `quantization` can do to 16-bit weights
QUANTIZATIONS = ("auto", *ROUNDINGS, "compressed-tensors", "awq", "gptq", "fp8", "exl3")
CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla", "bfloat16", "float16")

PAGE_TOKENS = 16
# The default tokens in one step. A CPU is already at its best rate with few, and a short step keeps
# other streams moving. A GPU needs many, so that each expert's weights serve enough rows.
CPU_TOKEN_BUDGET = 512
GPU_TOKEN_BUDGET = 2048
MOST_RANKS = 128  # along each way of dividing a model
DEFAULT_IMAGE_LIMIT = 999  # per prompt, as in vLLM
# The first three of these ask for nothing that is not so already.
_STRUCTURED_OUTPUTS_KEYS = (
    "backend",
    "disable_fallback",
    "disable_additional_properties",
    "disable_any_whitespace",
    "reasoning_parser",
)


class Settings(msgspec.Struct, kw_only=True):
    model: str
    dtype: str = "auto"
    backend: str = "auto"  # triton if there is a GPU, and otherwise native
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

    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False
    decode_context_parallel_size: int = 1
    dcp_comm_backend: str = "a2a"
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    distributed_executor_backend: str = "mp"
    gpu_memory_utilization: float | None = None  # of a device's memory, or on a CPU the machine's

    # The rest concern only the front process.
    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: dict[str, Any] = {}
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
    allowed_local_media_path: str | None = None
    allowed_media_domains: list[str] = []

    def __post_init__(self) -> None:
        dtype = str(self.dtype).lower().removeprefix("torch.")
        self.dtype = DTYPE_ALIASES.get(dtype, dtype)
        self.backend, self.load_format = str(self.backend).lower(), str(self.load_format).lower()
        self.enforce_eager = bool(self.enforce_eager)
        self.skip_kernel_check = bool(self.skip_kernel_check)
        self.async_scheduling = self.async_scheduling is None or bool(self.async_scheduling)
        # vLLM names a kernel after the method, as in awq_marlin.
        method = str(self.quantization).lower().removesuffix("_marlin").replace("_", "-")
        self.quantization = "auto" if method == "none" else method
        self.kv_cache_dtype = str(self.kv_cache_dtype).lower()
        self.scheduling_policy = str(self.scheduling_policy).lower()
        self.enable_prefix_caching = bool(self.enable_prefix_caching)
        self.model, self.generation_config = str(self.model), str(self.generation_config)
        if self.max_model_len == -1:  # vLLM's spelling of "auto"
            self.max_model_len = None
        for name, choices in (
            ("dtype", ("auto", *get_args(Dtype))),
            ("backend", BACKENDS),
            ("load_format", LOAD_FORMATS),
            ("quantization", QUANTIZATIONS),
            ("kv_cache_dtype", CACHE_DTYPES),
            ("scheduling_policy", ("fcfs", "priority")),
        ):
            if getattr(self, name) not in choices:
                given = short_repr(getattr(self, name))
                raise StartupError(f"{flag(name)} must be one of {', '.join(choices)}, not {given}")
        self._check_integer("max_num_seqs", 1, 2**16)
        if self.max_num_batched_tokens is not None:
            self._check_integer("max_num_batched_tokens", 1, 2**24)
        self._check_integer("seed", -(2**63), 2**63 - 1)
        if self.max_model_len is not None:
            self._check_integer("max_model_len", 1, 2**30)
        if self.kv_cache_memory_bytes is not None:
            self._check_integer("kv_cache_memory_bytes", 1, 2**60)
        self._check_integer("max_logprobs", -1, 2**31)
        if type(self.step_timeout) not in (int, float) or not 0 < self.step_timeout <= 10**9:
            raise StartupError(
                f"--step-timeout must be above 0 and at most {10**9} seconds, "
                f"not {short_repr(self.step_timeout)}"
            )
        self._read_layout()
        self._read_front_settings()
        _ = self.speculation  # refuses a bad one
        self.limit_mm_per_prompt = _media_limits(self.limit_mm_per_prompt)
        self.language_model_only = bool(self.language_model_only) or self.image_limit == 0

    @property
    def image_limit(self) -> int:
        return int(self.limit_mm_per_prompt.get("image", DEFAULT_IMAGE_LIMIT))

    @property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config) if self.speculative_config else None

    @property
    def token_budget(self) -> int:
        """The most tokens in one step. A worker resolves the backend `auto` before it asks."""
        default = GPU_TOKEN_BUDGET if self.backend == "triton" else CPU_TOKEN_BUDGET
        return self.max_num_batched_tokens or default

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def page_tokens(self) -> int:
        """As the scheduler counts them: each rank that shares the context has a part of a page."""
        return PAGE_TOKENS * self.decode_context_parallel_size

    def _read_layout(self) -> None:
        for name in ("tensor", "decode_context", "pipeline", "data"):
            self._check_integer(f"{name}_parallel_size", 1, MOST_RANKS)
        self.enable_expert_parallel = bool(self.enable_expert_parallel)
        self.dcp_comm_backend = str(self.dcp_comm_backend).lower()
        if self.dcp_comm_backend not in ("a2a", "ag_rs"):
            raise StartupError("--dcp-comm-backend must be a2a or ag_rs")
        self.distributed_executor_backend = str(self.distributed_executor_backend).lower()
        if self.distributed_executor_backend not in ("mp", "uni", "ray"):
            raise StartupError("--distributed-executor-backend must be mp or ray")
        share = self.gpu_memory_utilization
        if share is not None and (type(share) not in (int, float) or not 0 < share <= 1):
            raise StartupError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {short_repr(share)}"
            )
        if self.tensor_parallel_size % (sharers := self.decode_context_parallel_size):
            raise StartupError(
                f"--decode-context-parallel-size {sharers} must divide --tensor-parallel-size, "
                f"which is {self.tensor_parallel_size}"
            )

    def _read_front_settings(self) -> None:
        for field in msgspec.structs.fields(self):
            value = getattr(self, field.name)
            if field.type == str | None and value is not None:
                setattr(self, field.name, str(value))  # paths, above all
            elif field.type in (dict[str, Any], list[str]):
                try:
                    data = msgspec.msgpack.encode(value, enc_hook=_path_text)
                    value = msgspec.msgpack.decode(data, type=field.type)
                except (TypeError, ValueError, OverflowError) as error:
                    raise StartupError(f"{flag(field.name)} is invalid: {error}") from None
                setattr(self, field.name, value)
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

    def _check_integer(self, name: str, low: int, high: int) -> None:
        value = getattr(self, name)
        if type(value) is not int or not low <= value <= high:
            raise StartupError(
                f"{flag(name)} must be a whole number from {low} to {high}, not {short_repr(value)}"
            )


def _path_text(value: object) -> str:
    if not isinstance(value, os.PathLike):
        raise TypeError(f"it cannot hold a {type(value).__name__}")
    return os.fsdecode(value)


def _media_limits(stated: Any) -> dict[str, int]:
    """A limit is a count, or an object with a `count` beside vLLM's hints for profiling."""
    if isinstance(stated, dict) and {str(k).lower() for k in stated} <= {"image", "video", "audio"}:
        limits = {
            kind.lower(): each.get("count", DEFAULT_IMAGE_LIMIT) if isinstance(each, dict) else each
            for kind, each in stated.items()
        }
        if all(type(count) is int and 0 <= count < 2**31 for count in limits.values()):
            return limits
    raise StartupError(
        f'--limit-mm-per-prompt takes counts like {{"image": 8, "video": 0}}, not {short_repr(stated)}'
    )


def merged(old: Any, new: Any) -> Any:
    """`new` laid over `old`, object within object."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def version() -> str:
    from importlib import metadata  # too slow to import on every start

    return metadata.version("stoker")
