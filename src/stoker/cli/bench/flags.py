"""The flags of `stoker bench`, which are those of `vllm bench serve` where they apply."""

import argparse
import math
from argparse import BooleanOptionalAction as Switch
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.args.parser import JsonObject, Parser, amount, positive
from stoker.cli.bench.pooling import POOLING_BACKENDS
from stoker.cli.bench.prompts import DATASETS
from stoker.contract.errors import short_repr
from stoker.contract.files import user_path

SAMPLING_FIELDS = {"temperature": float, "top_p": float, "top_k": int, "min_p": float}
_LONG_HELP_ONLY = """host port served_model_name header endpoint extra_body seed
    prefix_repetition_num_prefixes random_range_ratio burstiness num_warmups result_filename
    result_dir disable_tqdm no_reranker lora_modules lora_assignment"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("mode", nargs="?", default="serve")  # as in `vllm bench serve`
    _add_server_flags(parser)
    _add_prompt_flags(parser)
    _add_load_flags(parser)
    _add_result_flags(parser)
    # These flags of vLLM's change nothing: no tokenizer is needed, and every metric is shown.
    for flag in ("--tokenizer", "--tokenizer-mode", "--percentile-metrics"):
        parser.add_argument(flag)
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.long_help_only.update(_LONG_HELP_ONLY.split(), SAMPLING_FIELDS)


def _add_server_flags(parser: Parser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--base-url", "--url", metavar="URL", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="(default: %(default)s)")
    add("--model", metavar="NAME", help="the model to ask for (default: the server's first)")
    add("--served-model-name", metavar="NAME", help="the same; it wins over --model")
    add("--lora-modules", nargs="+", metavar="NAME", help="adapters to ask for in its place")
    add(
        "--lora-assignment",
        choices=("random", "round-robin"),
        default="random",
        help="how each prompt gets one of them (default: %(default)s)",
    )
    add("--api-key", metavar="KEY", help="(default: VLLM_API_KEY or OPENAI_API_KEY)")
    add("--header", nargs="+", default=[], metavar="NAME=VALUE", help="for every request")
    add(
        "--backend",
        choices=("vllm", "openai", "openai-chat", *POOLING_BACKENDS),
        metavar="NAME",
        help="openai for completions, openai-chat, openai-embeddings or vllm-rerank "
        "(default: chat for multi-turn and custom)",
    )
    add("--endpoint", metavar="PATH", help="the route, if it is not the usual one")


def _add_prompt_flags(parser: Parser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add(
        "--dataset-name",
        type=_dataset_name,
        metavar="NAME",
        help=f"{', '.join(DATASETS)} (default: random)",
    )
    add("--dataset-path", type=user_path, metavar="FILE", help="JSONL, with `prompt` or `messages`")
    add("--num-prompts", type=positive, metavar="N", help="(default: 32, or the file's lines)")
    add(
        "--input-len",
        type=positive,
        metavar="N",
        help="a prompt's tokens (default: 1024 if random, else 256)",
    )
    add("--output-len", type=positive, metavar="N", help="a reply's tokens (default: 128)")
    add("--prefix-len", type=amount, metavar="N", help="shared tokens before a prompt's own")
    # vLLM has a separate flag for each dataset's lengths.
    add("--random-input-len", type=positive, dest="input_len")
    add("--random-output-len", type=positive, dest="output_len")
    add("--random-prefix-len", type=amount, dest="prefix_len")
    add("--prefix-repetition-suffix-len", type=positive, dest="input_len")
    add("--prefix-repetition-output-len", type=positive, dest="output_len")
    add("--prefix-repetition-prefix-len", type=amount, dest="prefix_len")
    add("--custom-output-len", type=positive, dest="output_len")
    add(
        "--prefix-repetition-num-prefixes",
        type=positive,
        default=10,
        metavar="N",
        help="different prefixes in prefix_repetition (default: %(default)s)",
    )
    add("--num-turns", type=positive, default=4, metavar="N", help="in multi-turn (default: 4)")
    add(
        "--random-range-ratio",
        type=_number_between(0, 0.999),
        default=0,
        metavar="SHARE",
        help="lengths vary by up to this share",
    )
    add(
        "--random-batch-size",
        type=positive,
        default=1,
        metavar="N",
        help="texts to embed or rerank in one request",
    )
    add("--no-reranker", action="store_true", help="random-rerank is for an embedder")
    add("--seed", type=int, metavar="N", help="repeat prompts and arrivals (default: fresh ones)")
    add("--ignore-eos", action=Switch, help="run each reply to its length (default: unless custom)")
    for name, kind in SAMPLING_FIELDS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X", help="(default: the server's)")
    add("--extra-body", action=JsonObject, metavar="JSON", help="more fields for every request")


def _add_load_flags(parser: Parser) -> None:
    add = parser.add_argument_group("load; several values make a sweep").add_argument
    add(
        "--request-rate",
        type=_comma_separated(_number_between(1e-6, math.inf)),
        nargs="+",
        metavar="RATE",
        help="arrivals per second (default: inf, all at once)",
    )
    add(
        "--max-concurrency",
        type=_comma_separated(positive),
        nargs="+",
        metavar="N",
        help="the most requests in flight",
    )
    add(
        "--burstiness",
        type=_number_between(1e-3, math.inf),
        default=1,
        metavar="X",
        help="1 is Poisson (default), lower is burstier, and inf is even",
    )
    add("--num-warmups", type=amount, default=0, metavar="N", help="unmeasured requests first")


def _add_result_flags(parser: Parser) -> None:
    add = parser.add_argument_group("results").add_argument
    add(
        "--metric-percentiles",
        type=_comma_separated(_number_between(0, 100)),
        default=[90, 99],
        metavar="LIST",
        help="beside mean and median (default: 90,99)",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", type=user_path, metavar="FILE.svg", help="draw the sweep")
    add("--save-result", action="store_true", help="write the JSON to a file as well")
    add("--result-filename", type=user_path, metavar="FILE", help="the JSON file's name")
    add("--result-dir", type=user_path, default=Path(), metavar="FOLDER", help="its folder")
    add("--disable-tqdm", action="store_true", help="no progress bar")


def _dataset_name(text: str) -> str:
    spellings = {name.replace("_", "-"): name for name in DATASETS}
    spellings |= {"shared-prefix": "prefix_repetition", "jsonl": "custom"}
    spelling = text.lower().replace("_", "-")
    if spelling not in spellings:
        raise argparse.ArgumentTypeError(f"{short_repr(text)} is not one of {', '.join(DATASETS)}")
    return spellings[spelling]


def _number_between(low: float, high: float) -> Callable[[str], float]:
    # argparse puts the inner function's name in its message: "invalid number value".
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{short_repr(text)} is not from {low:g} to {high:g}")
        return float(text)

    return number


def _comma_separated(parse_item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def numbers(text: str) -> list[Any]:
        return [parse_item(item) for item in text.strip(",").split(",")]

    return numbers
