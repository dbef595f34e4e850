"""Reads the arguments of `stoker plan`, and prints its forecast as a table or as JSON."""

import argparse
import gc
import json
import logging
import os
import textwrap
from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.args import flags
from stoker.args.parser import Parser, amount
from stoker.cli.serve import server_options
from stoker.cli.terminal import table
from stoker.contract.errors import StartupError, size_text
from stoker.contract.settings import Settings, flag

Json = dict[str, Any]

_SHOWN = """model_tag config dtype quantization kv_cache_dtype max_model_len max_num_seqs
    gpu_memory_utilization tensor_parallel_size enable_expert_parallel
    decode_context_parallel_size pipeline_parallel_size"""
_COLUMNS = ("resident_weights", "state", "cache", "workspace", "total", "available")
EXAMPLE_BANDWIDTH = {"cpu": 50 * 10**9, "gpu": 10**12}  # bytes/s, if none is given
EXAMPLE_DISK_BANDWIDTH = 2 * 10**9  # bytes/s, as of a modest NVMe drive


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker plan MODEL [options]"
    parser.description = (
        "Show the memory that `stoker serve` would use with the same flags, and what would fit.\n"
        "MODEL may also be a config.json alone. No weights are downloaded."
    )
    add = parser.add_argument_group("plan").add_argument
    flags.add_arguments(parser, shown=_SHOWN.split())
    add(
        "--device-memory",
        type=_size,
        metavar="BYTES",
        help="of each GPU, such as 95GiB (default: this machine's free RAM, and no GPU)",
    )
    add("--memory-bandwidth", type=_size, metavar="RATE", help="of each GPU, or of RAM: 1.8TB/s")
    add(
        "--disk-bandwidth",
        type=_size,
        metavar="RATE",
        help="for experts that RAM cannot hold: 2GB/s",
    )
    add("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    gc.disable()  # It would walk a large checkpoint's 150,000 headers again and again.
    logging.getLogger("stoker").setLevel(logging.WARNING)  # notices about flags are for `serve`
    settings = _read_settings(args)
    facts = _facts(settings, args.device_memory, args.memory_bandwidth, args.disk_bandwidth)
    print(json.dumps(facts, indent=2) if args.json else "\n".join(_lines(facts)))
    return 0


def _read_settings(args: argparse.Namespace) -> Settings:
    settings = flags.read_settings(args)
    server_options(args)  # a plan needs none of them, but `serve` would refuse a bad one
    if args.device_memory and settings.backend == "auto":
        settings = msgspec.structs.replace(settings, backend="triton")
    return settings


def _facts(
    settings: Settings,
    device_memory: int | None,
    bandwidth: int | None,
    disk_bandwidth: int | None = None,
) -> Json:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # only small files are fetched
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's threads would only take time to start
    from stoker.engine.adapters import read_model_or_base
    from stoker.engine.preflight import check_front
    from stoker.planner.forecast import Forecaster
    from stoker.planner.memory_model import MemoryModel
    from stoker.planner.remedies import Remedies
    from stoker.worker.startup.checkpoint_info import read_checkpoint_info
    from stoker.worker.step.profile import NEEDS_NATIVE

    if settings.enable_step_profile and settings.backend not in ("auto", "native"):
        raise StartupError(NEEDS_NATIVE)
    info, settings, _ = read_model_or_base(read_checkpoint_info, settings)
    check_front(info.files, settings)
    model = MemoryModel(settings, info)
    if settings.lora_modules:
        from stoker.planner.adapters import check_adapters

        check_adapters(settings, info.files, model.rank(settings, 0).model)
    forecaster = Forecaster(model, device_memory)
    formats, ranks, sizes, full_length_requests, refusal, must_map = forecaster.forecast(settings)
    remedies = Remedies(forecaster, settings).find() if refusal or must_map else []
    pooling = info.files.pooling
    tokens = 0 if refusal or model.config.is_encoder else sizes.pages[0] * settings.page_tokens

    # GPUs read side by side, and stages one after another. CPU ranks share one memory.
    reads = [rank.read_per_token for rank in ranks]
    stage_size = settings.tensor_parallel_size
    stages = [reads[first : first + stage_size] for first in range(0, len(reads), stage_size)]
    read = sum(map(max if device_memory else sum, stages))
    bandwidth = bandwidth or EXAMPLE_BANDWIDTH["gpu" if device_memory else "cpu"]
    disk_bandwidth = disk_bandwidth or EXAMPLE_DISK_BANDWIDTH
    disk_read = sum(rank.disk_read_per_token for rank in ranks)
    seconds_per_token = read / bandwidth + disk_read / disk_bandwidth
    why_not = f" ({info.why_not})" if info.why_not else ""
    return {
        "model": settings.model,
        "formats": formats,
        "pooling": pooling and pooling.summary,
        "assumed": model.inferred and model.inferred.description + why_not,
        "device_memory_bytes": device_memory,
        "gpu_memory_utilization": forecaster.memory_share(settings),
        "replicas": settings.data_parallel_size,
        "fits": not refusal,
        "refusal": refusal or None,
        "needs_weight_cache": must_map,
        "settings_that_fit": list(map(_as_flags, remedies)),
        "weight_bytes_per_rank": max(rank.weights for rank in ranks),
        "resident_weight_bytes_per_rank": max(rank.resident_weights for rank in ranks),
        "lora_slots": settings.max_loras if settings.enable_lora else 0,
        "lora_bytes_per_rank": max(
            model.rank(settings, rank).manifest.adapter_bytes for rank in range(settings.ranks)
        ),
        "ranks": list(map(msgspec.structs.asdict, ranks)),
        "cache_tokens": tokens,
        "max_model_len": sizes.max_model_len,
        "model_context_limit": model.config.context_limit,
        "full_length_requests": full_length_requests,
        "max_running_requests": 0 if refusal else sizes.num_slots,
        "bytes_read_per_token": read,
        "memory_bandwidth": bandwidth,
        "decode_tokens_per_second": None if pooling else 1 / seconds_per_token,
        "disk_bytes_read_per_token": disk_read,
        "disk_bandwidth": disk_bandwidth,
    }


def _lines(facts: Json) -> Iterator[str]:
    ranks = facts["ranks"]
    device = facts["device_memory_bytes"]
    count = len(ranks) * facts["replicas"]
    yield f"{facts['model']}: {facts['formats']} weights"
    if device:
        share = f"--gpu-memory-utilization {facts['gpu_memory_utilization']:g}"
        gpus = "1 GPU" if count == 1 else f"{count} GPUs"
        yield f"On {gpus} of {size_text(device)}, at {share}."
    else:
        yield "On the CPU of this machine; --device-memory plans for GPUs."
    if facts["replicas"] > 1:
        yield f"The figures are for each of {facts['replicas']} replicas."
    if facts["assumed"]:
        yield textwrap.fill(f"From the config alone, assuming that {facts['assumed']}.", 100)
    rows = [["rank", "weights", *_COLUMNS[1:]]]
    rows += [[str(n), *(_cell(rank[name]) for name in _COLUMNS)] for n, rank in enumerate(ranks)]
    yield f"\n{table(rows)}\n"
    logged = facts["weight_bytes_per_rank"]
    resident = facts["resident_weight_bytes_per_rank"]
    if facts["needs_weight_cache"]:
        yield from _mapping_lines(facts)
    elif resident != logged:
        yield f"Weights   {_cell(resident)} in memory, as the CPU kernels hold bfloat16 in 12 bits"
        yield f"          {_cell(logged)} at 16 bits, which is what serve logs and makes room for"
    if facts["lora_slots"]:
        size = _cell(facts["lora_bytes_per_rank"])
        yield f"LoRA      {size} of the workspace, for --max-loras {facts['lora_slots']}"
    if facts["fits"]:
        length = facts["max_model_len"]
        limit = facts["model_context_limit"]
        allowed = f" (the model allows {limit:,})" if length < limit else ""
        tokens = facts["cache_tokens"]
        yield (
            f"Cache     {tokens:,} tokens" if tokens else "Cache     none, as an encoder needs none"
        )
        yield (
            f"Requests  {facts['full_length_requests']:,} at the full {length:,} tokens{allowed}, "
            f"and up to {facts['max_running_requests']:,} at once"
        )
    if facts["pooling"]:
        yield f"Pooling   {facts['pooling']}"
    else:
        yield (
            f"Decode    at most {facts['decode_tokens_per_second']:,.1f} tokens/s for one short "
            f"stream, at --memory-bandwidth {facts['memory_bandwidth'] / 1e9:g}GB/s"
        )
    if not facts["fits"]:
        yield "\n" + textwrap.fill(f"It does not fit: {facts['refusal'].partition(';')[0]}.", 100)
        yield "Any one of these would:" if facts["settings_that_fit"] else "No setting would help."
        yield from (f"  {words}" for words in facts["settings_that_fit"])
    elif facts["settings_that_fit"]:
        yield "\nIt fits only with the weight cache. With any one of these it would fit without:"
        yield from (f"  {words}" for words in facts["settings_that_fit"])


def _mapping_lines(facts: Json) -> Iterator[str]:
    """Says what to expect of weights that fit only because they are mapped."""
    yield "Weights   mapped from the weight cache, which the first start writes before it serves"
    if facts["replicas"] > 1:
        yield "          held once for all replicas; the table gives each its share"
    paged = sum(rank["paged_experts"] for rank in facts["ranks"])
    on_disk = sum(rank["experts_on_disk"] for rank in facts["ranks"])
    if on_disk:
        rate = facts["disk_bandwidth"]
        yield f"Experts   {_cell(on_disk)} of {_cell(paged)} do not fit, and are paged in from disk"
        yield (
            f"          {_cell(facts['disk_bytes_read_per_token'])} for each decoded token, if the "
            f"experts are used evenly, at --disk-bandwidth {rate / 1e9:g}GB/s"
        )
        yield f"          up to {paged / rate:,.1f} s for a step of a prefill, which uses them all"


def _cell(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return size_text(size) if size else "-"


def _as_flags(changes: Json) -> str:
    words = []
    for name, value in changes.items():
        if value is None:
            words.append(f"(without {flag(name)})")
        else:
            words.append(flag(name) if value is True else f"{flag(name)} {value}")
    return " ".join(words)


def _size(text: str) -> int:
    if (size := amount(text.strip().removesuffix("/s"))) < 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} would be {size} bytes; add a unit, such as GiB")
    return size
