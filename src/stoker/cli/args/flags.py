"""The flags of `stoker serve`. Those that are not given stay None."""

import argparse
import json
from argparse import BooleanOptionalAction as Switch
from collections.abc import Collection
from functools import partial
from typing import Any

from stoker.cli.args.parser import JsonObject, Parser, amount, amount_or_auto, words_or_json
from stoker.contract.errors import StartupError
from stoker.contract.settings import CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET, Settings, flag
from stoker.contract.speculation import SHORTHANDS
from stoker.contract.vllm.flags import UNUSED_FLAGS, check_vllm_flags
from stoker.text.formats import REASONING_FORMATS, TOOL_FORMATS

_JSON: dict[str, Any] = {"action": JsonObject, "metavar": "JSON"}


def add_arguments(parser: Parser, shown: Collection[str] = ()) -> None:
    """The short help lists only those whose `dest` is in `shown`."""
    defaults, earlier = Settings(model=""), len(parser._actions)
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument("--model", help="the same, as a flag")
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file of flags; the command line wins"
    )

    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--served-model-name", nargs="+", metavar="NAME", help="names that requests may use")
    add("--root-path", metavar="PATH", help="the prefix under which a proxy shows the server")
    add("--enable-force-include-usage", action=Switch, help="end every stream with its usage")

    add = parser.add_argument_group("access").add_argument
    add("--api-key", nargs="+", metavar="KEY", help="keys, one of which a request must carry")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    add("--ssl-keyfile", metavar="FILE", help="its key, if that is in another file")
    add("--ssl-ca-certs", metavar="FILE", help="authorities that clients' certificates may have")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="2 demands a client's certificate")
    for name in ("origins", "methods", "headers"):
        add(
            f"--allowed-{name}",
            type=words_or_json,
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
    add("--trust-request-chat-template", action=Switch, help="let a request bring a template")

    add = parser.add_argument_group("logs").add_argument
    add("--enable-log-requests", action=Switch, help="log each request's settings, but no text")
    add("--disable-log-requests", action=Switch, help="the default")
    add("--enable-step-profile", action=Switch, help="print each op's time and bytes, now and then")
    add("--disable-log-stats", action=Switch, help="leave out the periodic line")
    add("--disable-uvicorn-access-log", action=Switch, help="leave out the line per request")
    add(
        "--uvicorn-log-level",
        type=str.lower,
        choices=("critical", "error", "warning", "info", "debug", "trace"),
        help="the HTTP server's level; above info, there is no access log",
    )

    add = parser.add_argument_group("chat").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja file or string, in place of the model's")
    add("--chat-template-content-format", metavar="FORM", help="auto (default), string or openai")
    add("--default-chat-template-kwargs", **_JSON, help="template variables for every request")
    add("--enable-auto-tool-choice", action=Switch, help="let the model call tools (default: on)")
    for name, formats in (("tool-call", TOOL_FORMATS), ("reasoning", REASONING_FORMATS)):
        add(
            f"--{name}-parser",
            metavar="NAME",
            help=f"{', '.join(formats)} or none (default: what the chat template shows)",
        )
    add("--reasoning-config", **_JSON, help="reasoning_start_str and reasoning_end_str")
    add("--structured-outputs-config", **_JSON, help="disable_any_whitespace, for every request")

    add = parser.add_argument_group("model").add_argument
    add("--dtype", metavar="TYPE", help="auto (default), bfloat16, float16 or float32")
    add(
        "--quantization",
        "-q",
        metavar="TYPE",
        help="int8 or int4 rounds a 16-bit checkpoint while it loads",
    )
    add(
        "--kv-cache-dtype",
        metavar="TYPE",
        help="auto (default: --dtype), fp8, or fp8_ds_mla for a latent cache",
    )
    add("--backend", help="auto (default), native for a CPU, triton for a GPU, or torch")
    add("--load-format", help="auto (default), or dummy: random weights, for timing")
    add("--enforce-eager", action=Switch, help="on a GPU, launch each kernel and use no graphs")
    add(
        "--skip-kernel-check",
        action=Switch,
        help="on a GPU, do not compare new kernels with their twins while the weights load",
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
    add("--override-generation-config", **_JSON, help="sampling defaults that win over those")
    add("--revision", help="the Hub's branch, tag or commit")
    add("--download-dir", metavar="FOLDER", help="in place of the Hub's cache")
    add("--tokenizer", metavar="SOURCE", help="a Hub id or folder, in place of the model's own")
    add("--tokenizer-revision", metavar="REVISION", help="its branch, tag or commit")
    add("--hf-overrides", **_JSON, help="changes to config.json")
    add("--rope-scaling", **_JSON, help="the same as --hf-overrides.rope_scaling")
    add("--max-logprobs", type=int, metavar="N", help="the most alternatives (default: 20)")
    add("--seed", type=int, help="seeds requests that have no seed of their own (default: 0)")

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
        help="the cache's size, such as 4G (default: half of the free RAM, or a GPU's rest)",
    )
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="of each GPU, to fill (default: 0.92); on a CPU, a ceiling",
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
        help="reuse the cache for prompts that begin alike (default: on)",
    )
    add(
        "--speculative-config",
        "-sc",
        **_JSON,
        help='guess tokens ahead: {"method": "ngram"}, {"method": "mtp"} or {"model": DRAFT}',
    )
    for name, key in SHORTHANDS.items():
        add(
            flag(name),
            dest="speculative_config",
            action=JsonObject,
            type=partial(_as_object, key),
            metavar="VALUE",
            help=f'its "{key}"',
        )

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

    add = parser.add_argument_group("several ranks").add_argument
    size: dict[str, Any] = {"type": int, "metavar": "N"}
    add("--tensor-parallel-size", "-tp", **size, help="ranks that share each layer")
    add("--enable-expert-parallel", "-ep", action=Switch, help="give those ranks whole experts")
    add("--decode-context-parallel-size", "-dcp", **size, help="of those, ranks that share a cache")
    add("--dcp-comm-backend", metavar="NAME", help="how they merge results: a2a (default) or ag_rs")
    add("--pipeline-parallel-size", "-pp", **size, help="stages, each with a run of the layers")
    add("--data-parallel-size", "-dp", **size, help="replicas, each with all of those ranks")
    add("--distributed-executor-backend", metavar="NAME", help="mp (default), or ray for a cluster")

    add = parser.add_argument_group("vLLM's, which change nothing or are refused").add_argument
    for name, (why, _, values, short) in UNUSED_FLAGS.items():
        kinds: dict[int | str, Any] = {0: {"action": Switch}, 1: {}, "+": {"nargs": "+"}}
        named: dict[str, Any] = {"metavar": "VALUE"} if values else {}
        add(flag(name), *filter(None, [short]), help=why, **kinds[values], **named)
    parser.rare |= {action.dest for action in parser._actions[earlier:]} - {*shown}


def _as_object(key: str, text: str) -> str:
    return json.dumps({key: text})


def read_settings(args: argparse.Namespace) -> Settings:
    """The engine's settings. vLLM's other flags are noted in the log, or refused."""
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
    return {name: value for name in names if (value := getattr(args, name)) is not None}
