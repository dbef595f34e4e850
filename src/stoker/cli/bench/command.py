"""`stoker bench`: measures a server at each combination of request rate and concurrency."""

import argparse
import itertools
import json
import math
import random
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from stoker.args.parser import Parser
from stoker.cli.bench import flags, report
from stoker.cli.bench.load import Endpoint, GenerationEndpoint, run_load
from stoker.cli.bench.plot import plot
from stoker.cli.bench.pooling import (
    POOLING_BACKENDS,
    RERANK_BACKEND,
    PoolingEndpoint,
    choose_pooling_backend,
)
from stoker.cli.bench.prompts import Dataset
from stoker.cli.client.event_loop import run_async
from stoker.cli.client.http import Client, Json, server_url
from stoker.cli.terminal import note
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import writing


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker bench [options]"
    flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.mode != "serve":
        raise StartupError(
            f"bench does not take {short_repr(args.mode)}; it measures a server that is running, "
            "which --url names, and --model picks among that server's models"
        )
    args.dataset_name = args.dataset_name or ("custom" if args.dataset_path else "random")
    pooling_backend = _pooling_backend(args)
    rng = random.Random(args.seed)
    dataset = Dataset(args, rng)
    result_path = _result_path(args)
    _check_output_paths(result_path, args.plot)
    endpoint = _make_endpoint(args, pooling_backend)
    # A pooling request is cut to the context without a word, so its sample is kept short.
    dataset.calibrate(endpoint.count_prompt_tokens, long_words=10 if pooling_backend else 24)
    endpoints = _with_adapters(endpoint, args, rng)
    if args.num_warmups:
        run_load(endpoints, dataset.sample(args.num_warmups), intervals=[0] * args.num_warmups)

    sweep = _sweep(args)
    results: list[Json] = []
    for request_rate, max_concurrency in sweep:
        result = {
            "model_id": endpoint.request_fields["model"],
            "dataset_name": args.dataset_name,
            "request_rate": "inf" if request_rate == math.inf else request_rate,
            "max_concurrency": max_concurrency,
        }
        # Each run has new prompts, since repeated ones would hit the server's prefix cache.
        conversations = dataset.sample(args.num_prompts)
        outcome = run_load(
            endpoints,
            conversations,
            intervals=[draw_interval(rng, request_rate, args.burstiness) for _ in conversations],
            max_concurrency=max_concurrency,
            progress_label=None if args.disable_tqdm else report.load_label(result),
        )
        summary = report.pooling_summary if pooling_backend else report.summary
        results.append(result | summary(outcome, args.metric_percentiles))
        if outcome.is_client_bound:
            note("This command kept a whole core busy, so the server may be faster than it shows.")
        if outcome.interrupted:
            note("Stopped. These figures count only the requests that had ended.")
            break

    json_text = json.dumps(results if len(sweep) > 1 else results[0], indent=2)
    print(json_text if args.json else report.format_table(results, args.metric_percentiles))
    if result_path:
        _write(result_path, json_text)
    if args.plot:
        _write(args.plot, plot(results, args.metric_percentiles))
    if errors := [error for result in results for error in result["errors"]]:
        num_failed = sum(result["failed"] for result in results)
        raise StartupError(f"{num_failed} request(s) failed: {errors[0]}")
    return 128 + signal.SIGINT if outcome.interrupted else 0


def _sweep(args: argparse.Namespace) -> list[tuple[float, int | None]]:
    """Returns every pair of a request rate and a concurrency limit that the flags give."""
    # Each flag takes several words, and each word is itself a list: `--max-concurrency 1,2 4`.
    rates = [rate for word in args.request_rate or () for rate in word]
    limits = [limit for word in args.max_concurrency or () for limit in word]
    return list(itertools.product(rates or [math.inf], limits or [None]))


def draw_interval(rng: random.Random, request_rate: float, burstiness: float) -> float:
    """Draws the seconds between two arrivals. Their mean is 1 / request_rate."""
    if request_rate == math.inf or burstiness == math.inf:
        return 1 / request_rate
    return rng.gammavariate(alpha=burstiness, beta=1 / (request_rate * burstiness))


def _pooling_backend(args: argparse.Namespace) -> str | None:
    """Returns None for generation. It checks that the dataset fits, and may choose one."""
    route = args.endpoint or args.base_url
    backend = choose_pooling_backend(args.backend, route, args.dataset_name)
    if backend == RERANK_BACKEND and args.dataset_name == "random":
        args.dataset_name = "random-rerank"
    if backend == RERANK_BACKEND and args.dataset_name not in ("random-rerank", "custom"):
        raise StartupError(f"{RERANK_BACKEND} needs --dataset-name random-rerank or custom")
    if backend != RERANK_BACKEND and args.dataset_name == "random-rerank":
        raise StartupError(f"--dataset-name random-rerank needs --backend {RERANK_BACKEND}")
    if backend and args.dataset_name == "multi-turn":
        raise StartupError(f"--dataset-name multi-turn needs replies, which {backend} lacks")
    if not backend and args.random_batch_size > 1:
        raise StartupError("--random-batch-size needs a --backend for embeddings or reranking")
    return backend


def _make_endpoint(args: argparse.Namespace, pooling_backend: str | None) -> Endpoint:
    headers = {}
    for header in args.header:
        name, equals, value = header.partition("=")
        if not equals:
            raise StartupError(f"--header takes NAME=VALUE, not {short_repr(header)}")
        headers[name] = value
    client = Client(args.base_url or server_url(args.host, args.port), args.api_key, headers)

    model = args.served_model_name or args.model or run_async(client.list_models())[0]
    route = "/" + args.endpoint.lstrip("/") if args.endpoint else None
    if pooling_backend:
        return PoolingEndpoint(
            client=client,
            backend=pooling_backend,
            route=route or POOLING_BACKENDS[pooling_backend],
            request_fields={"model": model} | (args.extra_body or {}),
        )

    values = vars(args)
    fields = {name: values[name] for name in flags.SAMPLING_FIELDS if values[name] is not None}
    fields["model"] = model
    if args.ignore_eos or (args.ignore_eos is None and args.dataset_name != "custom"):
        fields["ignore_eos"] = True
    return GenerationEndpoint(
        client=client,
        is_chat=_uses_chat(args),
        route=route,
        request_fields=fields | (args.extra_body or {}),
    )


def _with_adapters(
    endpoint: Endpoint, args: argparse.Namespace, rng: random.Random
) -> Iterator[Endpoint]:
    """Gives each conversation its endpoint, which asks for one of `--lora-modules` if any."""
    if not args.lora_modules:
        return itertools.repeat(endpoint)
    adapted = [endpoint.for_model(name) for name in args.lora_modules]
    if args.lora_assignment == "round-robin":
        return itertools.cycle(adapted)
    return (rng.choice(adapted) for _ in itertools.count())


def _uses_chat(args: argparse.Namespace) -> bool:
    """Chooses chat or plain completions by `--backend`, then by the route, then by the dataset."""
    if args.backend == "openai-chat":
        return True
    route: str = (args.endpoint or args.base_url or "").rstrip("/")
    if args.endpoint or route.endswith("/completions"):
        return route.endswith("chat/completions")
    return not args.backend and args.dataset_name in ("multi-turn", "custom")


def _result_path(args: argparse.Namespace) -> Path | None:
    if not (args.save_result or args.result_filename):
        return None
    name = args.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
    return Path(args.result_dir, name)


def _check_output_paths(result_path: Path | None, plot_path: Path | None) -> None:
    """Raises now, and not after a long run, if a file cannot be written."""
    if plot_path and plot_path.suffix.lower() != ".svg":
        raise StartupError(f"--plot draws SVG, so name a file that ends in .svg, not {plot_path}")
    for path in filter(None, [result_path, plot_path]):
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            existed = path.exists()
            path.open("a").close()
            if not existed:
                path.unlink()


def _write(path: Path, content: str) -> None:
    with writing(path):
        path.write_text(content + "\n", encoding="utf-8")
    note(f"Wrote {path}")
