"""The flags of `stoker serve`, which every command that names a model shares.

Most have no default here. A flag that is not given stays None, and the default of `Settings` or
`ServerOptions` applies.
"""

import argparse
import json
from argparse import BooleanOptionalAction as Switch
from collections.abc import Collection
from functools import partial
from typing import Any

from stoker.args.parser import JsonObject, Parser, amount, amount_or_auto, string_list
from stoker.contract.errors import StartupError
from stoker.contract.settings import CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET, Settings, flag
from stoker.contract.speculation import SHORTHANDS
from stoker.contract.vllm.flags import UNUSED_FLAGS, check_vllm_flags

_JSON: dict[str, Any] = {"action": JsonObject, "metavar": "JSON"}


def add_arguments(parser: Parser, shown: Collection[str] = ()) -> None:
    """Adds all the flags. Plain `--help` lists only those whose `dest` is in `shown`."""
    earlier_actions = set(parser.group_titles)
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument("--model", help="the same as MODEL")
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file of flags; the command line wins"
    )
    add_flag_groups(parser)
    added = {action.dest for action in parser.group_titles if action not in earlier_actions}
    parser.long_help_only |= added - set(shown)


def add_flag_groups(parser: Any) -> None:
    """Adds all but the model and `--config`. It calls only the parser's `add_argument_group`."""
    defaults = Settings(model="")
    _add_server_flags(parser)
    _add_access_flags(parser)
    _add_log_flags(parser)
    _add_chat_flags(parser)
    _add_model_flags(parser, defaults)
    _add_lora_flags(parser, defaults)
    _add_batching_flags(parser, defaults)
    _add_overload_flags(parser, defaults)
    _add_parallelism_flags(parser)
    _add_unused_vllm_flags(parser)


def _add_server_flags(parser: Parser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--served-model-name", nargs="+", metavar="NAME", help="names that requests may use")
    add("--root-path", metavar="PATH", help="the prefix under which a proxy shows the server")
    add("--enable-force-include-usage", action=Switch, help="end every stream with its usage")


def _add_access_flags(parser: Parser) -> None:
    add = parser.add_argument_group("access").add_argument
    add("--api-key", nargs="+", metavar="KEY", help="keys, one of which a request must carry")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    add("--ssl-keyfile", metavar="FILE", help="the certificate's key, if it is a separate file")
    add("--ssl-ca-certs", metavar="FILE", help="the CAs that may sign a client's certificate")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="2 demands a client's certificate")
    for name in ("origins", "methods", "headers"):
        add(
            f"--allowed-{name}",
            type=string_list,
            metavar="JSON",
            help=f'the {name} that CORS allows (default: ["*"])',
        )
    add("--allow-credentials", action=Switch, help="let CORS requests carry credentials")
    add("--allowed-local-media-path", metavar="FOLDER", help="where file: images may be")
    add(
        "--allowed-media-domains",
        nargs="+",
        metavar="HOST",
        help="fetch images only from these, even if they are private (default: any public host)",
    )
    add("--trust-request-chat-template", action=Switch, help="accept a request's own template")
    add(
        "--enable-control-routes",
        action=Switch,
        help="serve /sleep, /pause, weight updates and the like, as VLLM_SERVER_DEV_MODE=1 does",
    )
    add(
        "--allowed-control-folders",
        nargs="+",
        metavar="FOLDER",
        help="where control routes may read weights and adapters (default: nowhere)",
    )
    add("--weight-transfer-config", **_JSON, help="how weight updates reach the server")


def _add_log_flags(parser: Parser) -> None:
    add = parser.add_argument_group("logs").add_argument
    add("--enable-log-requests", action=Switch, help="log each request's settings, but no text")
    add("--disable-log-requests", action=Switch, help="do not log requests (the default)")
    add("--enable-step-profile", action=Switch, help="periodically print each op's time and bytes")
    add("--disable-log-stats", action=Switch, help="do not log throughput periodically")
    add("--disable-uvicorn-access-log", action=Switch, help="do not log each HTTP request")
    add(
        "--uvicorn-log-level",
        type=str.lower,
        choices=("critical", "error", "warning", "info", "debug", "trace"),
        help="the HTTP server's level; above info, there is no access log",
    )


def _add_chat_flags(parser: Parser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja file or string, in place of the model's")
    add("--chat-template-content-format", metavar="FORM", help="auto (default), string or openai")
    add("--default-chat-template-kwargs", **_JSON, help="template variables for every request")
    add("--enable-auto-tool-choice", action=Switch, help="let the model call tools (default: on)")
    for name in ("tool-call", "reasoning"):
        add(
            f"--{name}-parser",
            metavar="NAME",
            help="one of vLLM's parsers, or none (default: detected from the chat template)",
        )
    add("--reasoning-config", **_JSON, help="reasoning_start_str and reasoning_end_str")
    add("--structured-outputs-config", **_JSON, help="disable_any_whitespace, for every request")


def _add_model_flags(parser: Parser, defaults: Settings) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--dtype", metavar="TYPE", help="auto (default), bfloat16, float16 or float32")
    add(
        "--quantization",
        "-q",
        metavar="TYPE",
        help="fp8, int8 or int4 quantises a 16-bit checkpoint while it loads",
    )
    add(
        "--kv-cache-dtype",
        metavar="TYPE",
        help="auto (default: --dtype), fp8, or fp8_ds_mla for a latent cache",
    )
    add("--backend", help="auto (default), native for a CPU, triton for a GPU, or torch")
    add("--model-impl", help="auto (default), or transformers: slower, for other architectures")
    add("--runner", help="auto (default), generate, or pooling: embeddings and scores, not text")
    add("--convert", help="auto (default), none, embed or classify: what a decoder is pooled for")
    add("--task", help="the older spelling of those two: generate, embed, classify or score")
    add("--pooler-config", **_JSON, help='changes to the pooling, like {"pooling_type": "MEAN"}')
    add("--load-format", help="auto (default), gguf, or dummy: random weights, for timing")
    add("--mmproj", metavar="FILE", help="a GGUF's vision tower (default: the one beside it)")
    add("--hf-config-path", metavar="SOURCE", help="a Hub id or folder, whose config.json is used")
    add(
        "--weight-cache",
        action=Switch,
        help="on a CPU, keep the packed weights on disk for later starts to map (default: on)",
    )
    add(
        "--weight-cache-dir",
        metavar="FOLDER",
        help="where to keep them (default: ~/.cache/stoker/weights)",
    )
    add("--enforce-eager", action=Switch, help="on a GPU, launch each kernel and use no graphs")
    add(
        "--skip-kernel-check",
        action=Switch,
        help="on a GPU, skip comparing new kernels with the reference ops at start-up",
    )
    add(
        "--async-scheduling",
        action=Switch,
        help="on a GPU, launch the next step while this one runs (default: on)",
    )
    add(
        "--generation-config",
        metavar="SOURCE",
        help="sampling defaults: auto (the model's; default), vllm (none), a folder or a Hub id",
    )
    add(
        "--language-model-only",
        action=Switch,
        help="leave the vision tower unloaded, and refuse images",
    )
    add(
        "--limit-mm-per-prompt",
        **_JSON,
        help=f'the most images in a prompt (default: {{"image": {defaults.image_limit}}})',
    )
    add("--override-generation-config", **_JSON, help="changes to the sampling defaults")
    add("--revision", help="the Hub's branch, tag or commit")
    add("--download-dir", metavar="FOLDER", help="where to download, in place of the Hub's cache")
    add("--hf-token", nargs="?", metavar="TOKEN", help="the Hub's token, in place of HF_TOKEN")
    add("--tokenizer", metavar="SOURCE", help="a Hub id or folder, in place of the model's own")
    add("--tokenizer-revision", metavar="REVISION", help="the tokenizer's branch, tag or commit")
    add("--hf-overrides", **_JSON, help="changes to config.json")
    add("--rope-scaling", **_JSON, help="the same as --hf-overrides.rope_scaling")
    add("--max-logprobs", type=int, metavar="N", help="the most logprobs per token (default: 20)")
    add(
        "--logprobs-mode",
        metavar="MODE",
        help="raw_logprobs (default), raw_logits, processed_logprobs or processed_logits",
    )
    add(
        "--enable-return-routed-experts",
        action=Switch,
        help="add to each reply the experts that its tokens were routed to",
    )
    add("--seed", type=int, help="seeds requests that have no seed of their own (default: 0)")


def _add_lora_flags(parser: Parser, defaults: Settings) -> None:
    add = parser.add_argument_group("LoRA adapters").add_argument
    count: dict[str, Any] = {"type": int, "metavar": "N"}
    add("--enable-lora", action=Switch, help="serve adapters (default: on if a flag names one)")
    add(
        "--lora-modules",
        nargs="+",
        metavar="NAME=PATH",
        help='adapters that a request may name as its model; also {"name": ..., "path": ...}',
    )
    add("--max-loras", **count, help=f"the most in one step (default: {defaults.max_loras})")
    add("--max-cpu-loras", **count, help="the most that a worker keeps (default: --max-loras)")
    add("--max-lora-rank", **count, help=f"the highest rank (default: {defaults.lora_rank})")
    add("--max-expert-lora-rank", **count, help="a lower limit for routed experts, to save memory")
    add("--lora-dtype", metavar="TYPE", help="auto (default: --dtype), or one of its types")
    add(
        "--lora-target-modules",
        nargs="+",
        metavar="NAME",
        help="apply adapters only to these modules, such as o_proj (default: all)",
    )
    add(
        "--enable-lora-embedding-modules",
        action=Switch,
        help="let adapters change the embedding and lm_head (default: on)",
    )
    add("--default-mm-loras", **_JSON, help='the adapter for prompts with images: {"image": PATH}')


def _add_batching_flags(parser: Parser, defaults: Settings) -> None:
    add = parser.add_argument_group("memory and batching").add_argument
    add(
        "--max-model-len",
        type=amount_or_auto,
        metavar="TOKENS",
        help="the limit on prompt plus reply (default: the most that fits)",
    )
    add(
        "--kv-cache-memory-bytes",
        type=amount,
        metavar="BYTES",
        help="the KV cache's size, such as 4G (default: half the free RAM, or the rest of a GPU)",
    )
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="the share of each GPU to fill (default: 0.92); on a CPU, an upper limit",
    )
    add(
        "--max-num-seqs",
        type=amount,
        metavar="N",
        help=f"the most requests in one step (default: {defaults.max_num_seqs})",
    )
    add(
        "--max-num-batched-tokens",
        type=amount,
        metavar="N",
        help=f"the most tokens in one step (default: {CPU_TOKEN_BUDGET} on a CPU, "
        f"{GPU_TOKEN_BUDGET} on a GPU)",
    )
    add(
        "--enable-prefix-caching",
        action=Switch,
        help="reuse the KV cache for prompts with a common prefix (default: on)",
    )
    add(
        "--speculative-config",
        "-sc",
        **_JSON,
        help='speculative decoding: {"method": "ngram"}, {"method": "mtp"} or {"model": DRAFT}',
    )
    for name, key in SHORTHANDS.items():
        add(
            flag(name),
            dest="speculative_config",
            action=JsonObject,
            type=partial(_as_json_object, key),
            metavar="VALUE",
            help=f'sets "{key}" in --speculative-config',
        )


def _add_overload_flags(parser: Parser, defaults: Settings) -> None:
    add = parser.add_argument_group("overload and recovery").add_argument
    add("--scheduling-policy", metavar="NAME", help="fcfs (default), or priority: lowest first")
    add(
        "--max-num-queued-reqs",
        type=amount,
        metavar="N",
        help="the most requests running or waiting; more get a 429 (default: 4096)",
    )
    add(
        "--step-timeout",
        type=float,
        metavar="SECONDS",
        help=f"replace a worker that makes no progress (default: {defaults.step_timeout})",
    )
    add(
        "--shutdown-timeout",
        type=float,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM (default: 600)",
    )


def _add_parallelism_flags(parser: Parser) -> None:
    add = parser.add_argument_group("parallelism across ranks").add_argument
    size: dict[str, Any] = {"type": int, "metavar": "N"}
    add("--tensor-parallel-size", "-tp", **size, help="ranks that split each layer")
    add("--enable-expert-parallel", "-ep", action=Switch, help="give each rank whole experts")
    add(
        "--decode-context-parallel-size",
        "-dcp",
        **size,
        help="tensor-parallel ranks that split a request's KV cache",
    )
    add(
        "--dcp-comm-backend", metavar="NAME", help="how -dcp merges results: a2a (default) or ag_rs"
    )
    add(
        "--pipeline-parallel-size",
        "-pp",
        **size,
        help="pipeline stages, each with consecutive layers",
    )
    add("--data-parallel-size", "-dp", **size, help="replicas, each with its own ranks")
    add("--distributed-executor-backend", metavar="NAME", help="mp (default), or ray for a cluster")


def _add_unused_vllm_flags(parser: Parser) -> None:
    add = parser.add_argument_group("vLLM flags that are ignored or refused").add_argument
    for name, unused in UNUSED_FLAGS.items():
        spellings = [flag(name), unused.short] if unused.short else [flag(name)]
        if unused.values == 0:
            add(*spellings, action=Switch, help=unused.why)
        elif unused.values == 1:
            add(*spellings, metavar="VALUE", help=unused.why)
        else:
            add(*spellings, nargs=unused.values, metavar="VALUE", help=unused.why)


def _as_json_object(key: str, text: str) -> str:
    return json.dumps({key: text})


def read_settings(args: argparse.Namespace) -> Settings:
    """Returns the engine's settings. Each unused flag of vLLM's is logged, or refused."""
    args.model = args.model_tag or args.model
    if not args.model:
        raise StartupError(
            "name a model before the flags, such as HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    if args.rope_scaling:
        args.hf_overrides = (args.hf_overrides or {}) | {"rope_scaling": args.rope_scaling}
    settings = Settings(**given(args, Settings.__struct_fields__))
    check_vllm_flags(vars(args))
    return settings


def given(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """Returns the values of those flags among `names` that were given."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}
