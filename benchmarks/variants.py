"""Compiles every kernel variant that the real models launch, for each card. It needs no GPU.

python benchmarks/variants.py [--cards sm_120] [--one-each] [--configs config.json ...]

It fails if a variant does not compile, does not fit the card's shared memory, or has Hopper's
register race. It prints each variant's registers, spills and shared memory, and how much memory
each rank would need. Put another Triton on PYTHONPATH to check that one.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import triton
from deployments import COMMON_SETTINGS, DEPLOYMENTS, deployment
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import CompiledKernel

from stoker.contract.errors import size_text
from stoker.contract.settings import Settings
from stoker.models.registry import read_config
from stoker.ops.triton.dry_run import DryRunDevice
from stoker.ops.triton.kernel import Hardware, Variant
from stoker.ops.triton.miscompiles import disassemble, register_races
from stoker.worker.model.checkpoint import dummy_checkpoint
from stoker.worker.startup.declaration import declare
from stoker.worker.startup.gpu import dry_run_on

CARDS = {
    "sm_90": Hardware(GPUTarget("cuda", 90, 32), 132, 227 << 10),  # H100
    "sm_100": Hardware(GPUTarget("cuda", 100, 32), 148, 227 << 10),  # B200
    "sm_120": Hardware(GPUTarget("cuda", 120, 32), 188, 99 << 10),  # RTX PRO 6000
    "gfx1201": Hardware(GPUTarget("hip", "gfx1201", 32), 32, 64 << 10),  # Radeon AI PRO R9700
}


def dry_run_rank(
    settings: Settings, rank: int, cards: list[Hardware], *, short: bool = False
) -> list[DryRunDevice]:
    """Dry-runs one rank on each card. `short` keeps only enough layers to have every kind."""
    folder = Path(settings.model)
    config = read_config(folder, settings.max_model_len)
    if short:
        config.num_hidden_layers = 4
        config.vision = None
    declaration = declare(settings, dummy_checkpoint(config, folder), rank)
    return [dry_run_on(card, declaration) for card in cards]


def registers(compiled: CompiledKernel) -> tuple[int, int]:
    """Returns the number of registers that a thread uses, and the bytes that it spills."""
    if "amdgcn" in compiled.asm:
        report = compiled.asm["amdgcn"]
        labels = ("; NumVgprs: ", "; ScratchSize: ")
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as binary:
            binary.write(compiled.asm["cubin"])
            command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
            report = subprocess.check_output(command, text=True)
        labels = ("REG:", "STACK:")
    used, spilled = (int(re.findall(label + r"(\d+)", report)[-1]) for label in labels)
    return used, spilled


class Compiled(NamedTuple):
    line: str
    spills: bool
    races: bool
    is_serialised: bool


def describe(card: Hardware, variant: Variant) -> Compiled:
    """Compiles the variant, and scans its code for the race independently of `Variant.compile`."""
    compiled = variant.compile(card)
    used, spilled = registers(compiled)
    shared = compiled.metadata.shared
    assert shared <= card.shared_bytes
    races = is_serialised = False
    if "wgmma" in compiled.asm.get("ptx", ""):
        races = bool(register_races(disassemble(compiled.asm["cubin"])))
        is_serialised = serialises_products(compiled)
    line = f"{used:9}{spilled:8}{shared:8}{compiled.metadata.num_stages:7}  {variant}"
    if races:
        line += " RACES"
    if is_serialised:
        line += " serialised"
    return Compiled(line, spills=spilled > 0, races=races, is_serialised=is_serialised)


def serialises_products(compiled: CompiledKernel) -> bool:
    """Returns whether ptxas makes each `wgmma` wait for the last, which it says only in its log."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(compiled.asm["ptx"])
        command = [get_ptxas(90).path, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return "wgmma.mma_async instructions are serialized" in log.stdout + log.stderr


def models_to_compile(configs: list[Path]) -> Iterator[tuple[str, Settings]]:
    """Yields the deployments, or else each config as one rank would serve it in bf16."""
    if not configs:
        yield from ((name, deployment(name)) for name in DEPLOYMENTS)
    for path in configs:
        config = json.loads(path.read_text())
        for fields in (config, config.get("text_config", {})):
            fields.pop("quantization_config", None)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            yield path.stem, Settings(model=folder, max_model_len=4096, **COMMON_SETTINGS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--one-each", action="store_true", help="one variant of each kernel")
    parser.add_argument(
        "--configs", nargs="+", type=Path, default=[], help="models in place of the deployments"
    )
    args = parser.parse_args()
    variants: dict[str, dict[Variant, None]] = {card: {} for card in args.cards}
    for name, settings in models_to_compile(args.configs):
        for rank in range(1 if args.one_each else settings.ranks):
            dry_runs = dry_run_rank(
                settings, rank, [CARDS[card] for card in args.cards], short=args.one_each
            )
            for card, dry_run in zip(args.cards, dry_runs, strict=True):
                variants[card] |= dry_run.variants
                size = size_text(dry_run.peak_bytes + dry_run.scratch_bytes)
                if not args.one_each:
                    count = len(dry_run.variants)
                    print(f"{name}, rank {rank}, {card}: {count} variants, {size} beside the cache")
    racing = 0
    for card, found in variants.items():
        chosen = {each.kernel: each for each in found}.values() if args.one_each else found
        print(f"\n{card}, Triton {triton.__version__}\nregisters spilled  shared stages")
        results = []
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for result in pool.map(partial(describe, CARDS[card]), chosen):
                print(result.line, flush=True)
                results.append(result)
        _, spills, races, serialised = zip(*results, strict=True)
        racing += sum(races)
        print(
            f"{card}: {len(chosen)} variants compiled and fit; {sum(spills)} spill registers, "
            f"{sum(serialised)} have serialised products, and {sum(races)} have the register race"
        )
    parser.exit(1 if racing else 0)


if __name__ == "__main__":
    main()
