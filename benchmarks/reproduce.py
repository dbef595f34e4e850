"""Measure Stoker's figures in docs/benchmarks.md, and draw that page's chart. `make bench` runs it.

Peers join the races if they are given. Results gather in --out, so parts may be run one at a time.
"""

import argparse
import json
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from chart import chart
from race import WORKLOADS, Row, measure, ratios

from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.worker.startup.machine import physical_cores

ROOT = Path(__file__).resolve().parent.parent
TEXT = Path(
    os.environ.get("STOKER_TEST_FILES", ROOT.parent / "shared"), "data/wikitext-2-valid.txt"
)
SMOL, SMALLER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SLICE, GLM = "slice-qwen3-next", "small-glm5-next"  # made from tests/configs, with random weights
WEIGHT_GB, DEEP_CACHE_GB = 0.724, 0.246  # that SmolLM2-360M reads for a token, counted at 16 bits
PROMPT_GFLOP = 0.753  # for each token of the prefill workload


class Race(NamedTuple):
    title: str
    model: str
    cache: str  # the size of 16,384 tokens
    int4: bool = False


RACES = {
    "smol": Race("SmolLM2-360M, bf16", SMOL, "640M"),
    "smol-q4": Race("SmolLM2-360M, 4-bit", SMOL, "640M", int4=True),
    "granite": Race("granite 3.1 1B MoE, bf16", GRANITE, "768M"),
    # 32M for the tokens, and room for snapshots of state, which llama.cpp keeps beside its cache.
    "slice-q4": Race("Qwen3-Next slice, 4-bit", SLICE, "256M", int4=True),
}
PERPLEXITY = f"perplexity.py {SMOL} TEXT --chunks 32"
SCRIPTS = {  # arguments for Python, in this folder
    "profile": [
        f"steps.py {SMOL} --profile --shapes decode depth decode-16 prefill",
        f"steps.py {SMOL} --profile --shapes decode prefill-deep --quantization int4",
        f"steps.py {SLICE} --profile --shapes decode prefill --quantization int4",
        f"steps.py {SLICE} --profile --shapes decode",
    ],
    "perplexity": [
        PERPLEXITY,
        f"{PERPLEXITY} --kv-cache-dtype fp8",
        f"{PERPLEXITY} --quantization int8",
        f"{PERPLEXITY} --quantization int4",
    ],
    "experts": [f"experts.py {SLICE}"],
    "context": [f"context.py {GLM} 2000 20000 200000"],
    "ranks": [
        f"ranks.py {GRANITE} tensor=1 tensor=2 --rounds 4",
        f"ranks.py {GLM} tensor=2 tensor=2,decode_context=2 --rounds 0",
    ],
    "speculation": [f"""speculation.py {SMOL} '{{"method": "ngram"}}'"""],
    "front": [f"front.py {SMOL} --text TEXT --hf-overrides.max_position_embeddings 131072"],
    "memory": ["memory.py"],
    "recovery": [f"recovery.py pause {SMALLER}", f"recovery.py streams {SMALLER}"],
    "soak": ["../tests/soak.py"],
    "accuracy": ["-m pytest ../tests -m 'full or not full' -s -k 'prose or fresh_install'"],
}


def located(word: str, args: argparse.Namespace) -> str:
    """A word of a command, with the text's path or a random model's folder in place of its name."""
    if word not in (SLICE, GLM):
        return str(args.text.resolve()) if word == "TEXT" else word
    folder = args.out.resolve() / word
    if not (folder / "model.safetensors").exists():
        config = ROOT / f"tests/configs/{word}.json"
        subprocess.run([sys.executable, ROOT / "tests/make_model.py", config, folder], check=True)
    return str(folder)


def servers(name: str, args: argparse.Namespace) -> dict[str, list[str]]:
    race = RACES[name]
    serving = ["serve", located(race.model, args), "--served-model-name", "m"]
    own = [*serving, "--kv-cache-memory-bytes", race.cache, "--max-model-len", "8192"]
    found = {"Stoker": [sys.executable, "-m", "stoker", *own, *["--quantization=int4"] * race.int4]}
    if args.llama_server:
        slots = shlex.split("-np 16 -kvu -c 16384 --cache-ram 0")
        found["llama.cpp"] = [args.llama_server, "-m", str(args.gguf / f"{name}.gguf"), *slots]
    if args.vllm and not race.int4:
        cores = ",".join(str(core[0]) for core in physical_cores())
        settings = [f"VLLM_CPU_OMP_THREADS_BIND={cores}", "VLLM_CPU_KVCACHE_SPACE=2"]
        settings += ["VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo"]
        settings += [f"PATH={Path(args.vllm).parent}:{os.environ['PATH']}"]
        found["vLLM"] = ["env", *settings, args.vllm, *serving, "--max-model-len", "8192"]
    return found


def read_weights(server: str, name: str, args: argparse.Namespace) -> None:
    """Brings them into the page cache, so that no server's start is a measure of the disk."""
    model = resolve(Settings(model=located(RACES[name].model, args)))
    files = [model.folder / shard for shard in model.shards]
    for path in [args.gguf / f"{name}.gguf"] if server == "llama.cpp" else files:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def read_limits(folder: Path) -> list[str]:
    """Three reports of roofline.cpp."""
    program, source = folder / "roofline", ROOT / "benchmarks/roofline.cpp"
    subprocess.run(["c++", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
    return [subprocess.check_output([program], text=True) for _ in range(3)]


def shares(row: Row, reports: list[str]) -> str:
    readings = [max(map(float, re.findall(r"([\d.]+) GB/s", report))) for report in reports]
    bandwidth = statistics.median(readings)
    line = (
        f"Of {bandwidth:.1f} GB/s (read: {readings}): "
        f"decode {row['decode'] * WEIGHT_GB / bandwidth:.2f}, "
        f"depth {row['depth'] * (WEIGHT_GB + DEEP_CACHE_GB) / bandwidth:.2f}"
    )
    if peaks := re.findall(r"bf16 dot product +(\d+)", "".join(reports)):
        peak = statistics.median(map(float, peaks))
        line += f"; of {peak:.0f} GFLOP/s: prefill {row['prefill'] * PROMPT_GFLOP / peak:.2f}"
    return line


def run_race(name: str, args: argparse.Namespace) -> dict[str, Row]:
    text, columns = args.text.read_text(encoding="utf-8"), ["start_s", *WORKLOADS, "memory_mib"]
    rows: dict[str, Row] = {}

    def show(server: str, row: Row) -> None:
        print(f"| {server} | " + " | ".join(f"{row[each]:.2f}" for each in columns) + " |")

    print(f"| {RACES[name].title} | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
    note = ""
    for server, words in servers(name, args).items():
        against_limits = (name, server) == ("smol", "Stoker")
        before = read_limits(args.out) if against_limits else []
        read_weights(server, name, args)
        command = shlex.join([*words, "--host", "127.0.0.1"]) + " --port {port}"
        rows[server] = measure(command, text, list(WORKLOADS), args.rounds)
        show(server, rows[server])
        if against_limits:
            note = shares(rows[server], before + read_limits(args.out))
    own, *peers = rows.values()
    if peers:
        show("Ratio", ratios(own, peers))
    print(note)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*RACES, *SCRIPTS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--text", type=Path, default=TEXT, help="WikiText-2's validation split")
    parser.add_argument("--rounds", type=int, default=3, help="of each workload in a race")
    parser.add_argument("--out", type=Path, default=ROOT / "build/bench")
    parser.add_argument("--llama-server", help="llama.cpp's program")
    parser.add_argument("--gguf", type=Path, default=Path(), help="a folder with RACE.gguf for it")
    parser.add_argument("--vllm", help="vLLM's program")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"--text: no file {args.text}; give 30,000 words of prose or more")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # which stops a server too
    args.out.mkdir(parents=True, exist_ok=True)

    kept = args.out / "races.json"
    races = json.loads(kept.read_text()) if kept.exists() else {}
    for part in args.only:
        print(f"\n## {part}\n")
        for line in SCRIPTS.get(part, ()):
            words = [located(word, args) for word in shlex.split(line)]
            print("$", line)
            subprocess.run([sys.executable, *words], cwd=ROOT / "benchmarks", check=True)
        if part in RACES:
            races[part] = run_race(part, args)
            kept.write_text(json.dumps(races, indent=1))
            tile = chart({race.title: races[key] for key, race in RACES.items() if key in races})
            (args.out / "benchmarks.svg").write_text(tile)


if __name__ == "__main__":
    main()
