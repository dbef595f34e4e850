"""`stoker bench`, with the flags of `vllm bench serve` where they apply."""

import argparse
import itertools
import json
import math
import random
import time
from argparse import BooleanOptionalAction as Switch
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.cli.args.parser import JsonObject, Parser, amount, positive
from stoker.cli.bench import report
from stoker.cli.bench.load import Target, run_load
from stoker.cli.bench.plot import plot
from stoker.cli.bench.prompts import DATASETS, Prompts
from stoker.cli.client.http import Client, Json, address
from stoker.cli.terminal import note
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path, writing

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float}


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker bench [options]"
    parser.add_argument("mode", nargs="?", default="serve")  # as in `vllm bench serve`

    add = parser.add_argument_group("server").add_argument
    add("--base-url", "--url", metavar="URL", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="(default: %(default)s)")
    add("--model", metavar="NAME", help="the model to ask for (default: the server's first)")
    add("--served-model-name", metavar="NAME", help="the same; it wins over --model")
    add("--api-key", metavar="KEY", help="(default: VLLM_API_KEY or OPENAI_API_KEY)")
    add("--header", nargs="+", default=[], metavar="NAME=VALUE", help="for every request")
    add(
        "--backend",
        choices=("vllm", "openai", "openai-chat"),
        metavar="NAME",
        help="openai for completions, or openai-chat (default: chat for multi-turn and custom)",
    )
    add("--endpoint", metavar="PATH", help="the route, if it is not the usual one")

    add = parser.add_argument_group("prompts").add_argument
    add(
        "--dataset-name",
        type=_dataset,
        metavar="NAME",
        help=f"{', '.join(DATASETS)} (default: random)",
    )
    add("--dataset-path", type=user_path, metavar="FILE", help="JSONL, with `prompt` or `messages`")
    add("--num-prompts", type=positive, metavar="N", help="(default: 32, or the file's lines)")
    for name, spellings, about in (
        (
            "input",
            ["prefix-repetition-suffix"],
            "a prompt's tokens (default: 1024 if random, else 256)",
        ),
        (
            "output",
            ["prefix-repetition-output", "custom-output"],
            "a reply's tokens (default: 128)",
        ),
        ("prefix", ["prefix-repetition-prefix"], "shared tokens that come before a prompt's own"),
    ):
        count = amount if name == "prefix" else positive
        add(f"--{name}-len", type=count, metavar="N", help=about)
        for spelling in (f"random-{name}", *spellings):
            add(f"--{spelling}-len", type=count, dest=f"{name}_len")
    add(
        "--prefix-repetition-num-prefixes",
        type=positive,
        default=10,
        metavar="N",
        help="different prefixes in prefix_repetition (default: %(default)s)",
    )
    add("--num-turns", type=positive, default=4, metavar="N", help="of multi-turn (default: 4)")
    add(
        "--random-range-ratio",
        type=_number(0, 0.999),
        default=0,
        metavar="SHARE",
        help="lengths vary by up to this share",
    )
    add("--seed", type=int, metavar="N", help="repeat prompts and arrivals (default: fresh ones)")
    add("--ignore-eos", action=Switch, help="run each reply to its length (default: unless custom)")
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X", help="(default: the server's)")
    add("--extra-body", action=JsonObject, metavar="JSON", help="more fields for every request")

    add = parser.add_argument_group("load; several values make a sweep").add_argument
    add(
        "--request-rate",
        type=_many(_number(1e-6, math.inf)),
        nargs="+",
        metavar="RATE",
        help="arrivals per second (default: inf, all at once)",
    )
    add(
        "--max-concurrency",
        type=_many(positive),
        nargs="+",
        metavar="N",
        help="the most requests in flight",
    )
    add(
        "--burstiness",
        type=_number(1e-3, math.inf),
        default=1,
        metavar="X",
        help="1 is Poisson (default), lower is burstier, and inf is even",
    )
    add("--num-warmups", type=amount, default=0, metavar="N", help="unmeasured requests first")

    add = parser.add_argument_group("results").add_argument
    add(
        "--metric-percentiles",
        type=_many(_number(0, 100)),
        default=[90, 99],
        metavar="LIST",
        help="beside mean and median (default: 90,99)",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", type=user_path, metavar="FILE.svg", help="draw the sweep")
    add("--save-result", action="store_true", help="write the JSON to a file as well")
    add("--result-filename", type=user_path, metavar="FILE", help="that file")
    add("--result-dir", type=user_path, default=Path(), metavar="FOLDER", help="its folder")
    add("--disable-tqdm", action="store_true", help="no progress bar")

    # No tokenizer is needed, and every metric is always shown.
    for unused in ("--tokenizer", "--tokenizer-mode", "--percentile-metrics"):
        add(unused)
    add("--trust-remote-code", action="store_true")
    parser.rare = {"host", "port", "served_model_name", "header", "endpoint", "extra_body", "seed"}
    parser.rare |= {"prefix_repetition_num_prefixes", "random_range_ratio", "burstiness"}
    parser.rare |= {"num_warmups", "result_filename", "result_dir", "disable_tqdm", *_SAMPLING}


def run(args: argparse.Namespace) -> int:
    if args.mode != "serve":
        raise StartupError(
            f"bench does not take {short_repr(args.mode)}; it measures a server that is running, "
            "which --url names, and --model picks among that server's models"
        )
    args.dataset_name = args.dataset_name or ("custom" if args.dataset_path else "random")
    chance = random.Random(args.seed)
    prompts = Prompts(args, chance)
    saved = _result_file(args)
    target = _target(args)
    prompts.calibrate(target.prompt_tokens)
    if args.num_warmups:
        run_load(target, prompts.make(args.num_warmups), [0] * args.num_warmups, None, None)

    rates = [*itertools.chain(*args.request_rate or [[math.inf]])]
    limits = [*itertools.chain(*args.max_concurrency or [[None]])]
    results: list[Json] = []
    for rate, limit in itertools.product(rates, limits):
        load = {"request_rate": "inf" if rate == math.inf else rate, "max_concurrency": limit}
        work = prompts.make(args.num_prompts)  # fresh, or a later point would hit the cache
        gaps = [_gap(chance, rate, args.burstiness) for _ in work]
        outcome = run_load(
            target, work, gaps, limit, None if args.disable_tqdm else report.label(load)
        )
        about = {"model_id": target.fields["model"], "dataset_name": args.dataset_name}
        results.append(about | load | report.summary(outcome, args.metric_percentiles))
        if outcome.interrupted:
            note("Stopped. These figures count only the requests that had ended.")
            break

    text = json.dumps(results if len(rates) * len(limits) > 1 else results[0], indent=2)
    print(text if args.json else report.tables(results, args.metric_percentiles))
    for path, content in ((saved, text), (args.plot, plot(results, args.metric_percentiles))):
        if path:
            with writing(path):
                path.write_text(content + "\n", encoding="utf-8")
            note(f"Wrote {path}")
    if errors := [error for result in results for error in result["errors"]]:
        raise StartupError(f"{sum(r['failed'] for r in results)} request(s) failed: {errors[0]}")
    return 130 if outcome.interrupted else 0


def _target(args: argparse.Namespace) -> Target:
    if malformed := [each for each in args.header if "=" not in each]:
        raise StartupError(f"--header takes NAME=VALUE, not {short_repr(malformed[0])}")
    headers = dict(each.split("=", 1) for each in args.header)
    client = Client(args.base_url or address(args.host, args.port), args.api_key, headers)
    chat = args.backend == "openai-chat"
    stated = (args.endpoint or args.base_url or "").rstrip("/")
    if args.endpoint or stated.endswith("/completions"):
        chat |= stated.endswith("chat/completions")
    elif not args.backend:
        chat = args.dataset_name in ("multi-turn", "custom")
    fields = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    fields["model"] = args.served_model_name or args.model or client.models()[0]
    if args.dataset_name != "custom" if args.ignore_eos is None else args.ignore_eos:
        fields["ignore_eos"] = True
    route = args.endpoint and "/" + args.endpoint.lstrip("/")
    return Target(client, chat, route, fields | (args.extra_body or {}))


def _result_file(args: argparse.Namespace) -> Path | None:
    """Checks the files to be written now, and not after a long run."""
    saved = None
    if args.save_result or args.result_filename:
        saved = args.result_dir / (
            args.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
        )
    if args.plot and args.plot.suffix.lower() != ".svg":
        raise StartupError(f"--plot draws SVG, so name a file that ends in .svg, not {args.plot}")
    for path in filter(None, [saved, args.plot]):
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            existed = path.exists()
            path.open("a").close()
            if not existed:
                path.unlink()
    return saved


def _gap(chance: random.Random, rate: float, burstiness: float) -> float:
    """Seconds between two arrivals, with a mean of 1 / rate."""
    if math.inf in (rate, burstiness):
        return 1 / rate
    return chance.gammavariate(burstiness, 1 / (rate * burstiness))


def _dataset(text: str) -> str:
    name = text.lower().replace("_", "-")
    spellings = {each.replace("_", "-"): each for each in DATASETS}
    spellings |= {"shared-prefix": "prefix_repetition", "jsonl": "custom"}
    if name not in spellings:
        raise argparse.ArgumentTypeError(f"{short_repr(text)} is not one of {', '.join(DATASETS)}")
    return spellings[name]


def _number(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{short_repr(text)} is not from {low:g} to {high:g}")
        return float(text)

    return number


def _many(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def numbers(text: str) -> list[Any]:
        return [read(each) for each in text.strip(",").split(",")]

    return numbers
