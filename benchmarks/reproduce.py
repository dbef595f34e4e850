"""Measures Stoker's figures in docs/benchmarks.md, and draws that page's chart.

`make bench` runs this. A *race* runs `race.py` on one model, for Stoker and for each peer whose
program is given. Results accumulate in --out, so parts may be run one at a time.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from chart import chart
from race import WORKLOADS, Entry, Row, exit_on_sigterm, ratios, run_entries

from stoker.worker.startup.machine import physical_cores

ROOT = Path(__file__).resolve().parent.parent
TEST_FILES = Path(os.environ.get("STOKER_TEST_FILES", ROOT.parent / "shared"))
DEFAULT_TEXT = TEST_FILES / "data/wikitext-2-valid.txt"

SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_EMBEDDER = "ibm-granite/granite-embedding-small-english-r2"
# These are made from tests/configs, with random weights.
QWEN_SLICE = "slice-qwen3-next"
GLM_SLICE = "slice-glm5-next"
SMALL_GLM = "small-glm5-next"
FAMILY_SLICES = ("slice-gemma-4", "slice-gpt-oss", "slice-nemotron-h")
# These are made by llama.cpp's tools from SmolLM2-1.7B-Instruct and GRANITE.
SCORED_GGUFS = (
    "smol1.7-Q4_K_M.gguf",
    "smol1.7-Q8_0.gguf",
    "smol1.7-IQ4_XS.gguf",
    "granite-Q4_K_M.gguf",
)

# These are ik_llama.cpp's best settings. It divides its cache evenly among its slots, so each
# workload has as many as it has streams. A Q8_0 cache is faster where the contexts are long.
IK_LLAMA_FLAGS = {
    ("decode",): "-rtr -np 1",
    ("prefill", "depth"): "-rtr -np 1 -ctk q8_0 -ctv q8_0",
    ("batch",): "-rtr -np 16",
    ("agent",): "-rtr -np 4 -ctk q8_0 -ctv q8_0",
}


class Race(NamedTuple):
    title: str
    model: str
    kv_cache_bytes: str  # enough for 16,384 tokens
    is_int4: bool = False
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    @property
    def is_gguf(self) -> bool:
        """Whether every server reads the same file, from the folder that --gguf names."""
        return self.model.endswith(".gguf")


RACES = {
    "smol": Race("SmolLM2-360M, bf16", SMOL_360M, kv_cache_bytes="640M"),
    "smol-q4": Race("SmolLM2-360M, 4-bit", SMOL_360M, kv_cache_bytes="640M", is_int4=True),
    "granite": Race("granite 3.1 1B MoE, bf16", GRANITE, kv_cache_bytes="768M"),
    "granite-q4": Race("granite 3.1 1B MoE, 4-bit", GRANITE, kv_cache_bytes="768M", is_int4=True),
    "smol1.7-q4km": Race("SmolLM2-1.7B, Q4_K_M", "smol1.7-Q4_K_M.gguf", kv_cache_bytes="3G"),
    # The tokens take 32M. The rest is for state snapshots, which llama.cpp keeps outside its cache.
    "slice-q4": Race("Qwen3-Next slice, 4-bit", QWEN_SLICE, kv_cache_bytes="256M", is_int4=True),
}
RACES |= {
    name: Race(f"{name}, bf16", name, kv_cache_bytes="1G", workloads=("decode", "prefill"))
    for name in FAMILY_SLICES
}
PERPLEXITY = f"perplexity.py {SMOL_360M} TEXT --chunks 32"
# Each line holds the arguments for Python, which runs in this folder.
SCRIPTS = {
    "shares": ["shares.py --text TEXT"],
    "profile": [
        f"steps.py {SMOL_360M} --profile --shapes decode depth decode-16 prefill",
        f"steps.py {SMOL_360M} --profile --shapes decode prefill-deep --quantization int4",
        f"steps.py {QWEN_SLICE} --profile --shapes decode prefill --quantization int4",
        f"steps.py {QWEN_SLICE} --profile --shapes decode",
    ],
    "perplexity": [
        PERPLEXITY,
        f"{PERPLEXITY} --kv-cache-dtype fp8",
        f"{PERPLEXITY} --quantization int8",
        f"{PERPLEXITY} --quantization int4",
        f"perplexity.py {SMOL_135M} TEXT --chunks 32",
        f"perplexity.py {SMOL_135M} TEXT --chunks 32 --quantization int4",
    ],
    "gguf-perplexity": [f"perplexity.py {name} TEXT --chunks 32" for name in SCORED_GGUFS],
    "experts": [f"experts.py ../tests/configs/{name}.json" for name in (GLM_SLICE, QWEN_SLICE)],
    "context": [f"context.py {SMALL_GLM} 2000 20000 200000"],
    "scaling": ["scaling.py"],
    "ranks": [
        f"ranks.py {GRANITE} tensor=1 tensor=2 --rounds 4",
        f"ranks.py {SMALL_GLM} tensor=2 tensor=2,decode_context=2 --rounds 0",
    ],
    "speculation": [f"""speculation.py {SMOL_360M} '{{"method": "ngram"}}'"""],
    "embeddings": ["embeddings.py", f"embeddings.py {GRANITE_EMBEDDER} --texts 256"],
    "lora": [f"lora.py {SMOL_360M}", f"lora.py {SMOL_360M} --quantization int4"],
    "front": [f"front.py {SMOL_360M} --text TEXT --hf-overrides.max_position_embeddings 131072"],
    "memory": ["memory.py"],
    "start": [f"start.py {model}" for model in (SMOL_135M, SMOL_360M, GRANITE)],
    "recovery": [f"recovery.py pause {SMOL_135M}", f"recovery.py streams {SMOL_135M}"],
    "sleep": [f"sleep.py {SMOL_135M} --kv-cache-memory-bytes 128M --max-model-len 1024"],
    "soak": ["../tests/soak.py"],
    "accuracy": ["-m pytest ../tests -m 'full or not full' -s -k 'prose or fresh_install'"],
}


def expand_placeholder(word: str, args: argparse.Namespace) -> str:
    """Gives the path of TEXT, of a GGUF, or of a random model, which is made if it is absent."""
    if word.endswith(".gguf"):
        return str(args.gguf.resolve() / word)
    if word == "TEXT":
        return str(args.text.resolve())
    if word not in (QWEN_SLICE, SMALL_GLM, *FAMILY_SLICES):
        return word
    folder = args.out.resolve() / word
    if not (folder / "model.safetensors").exists():
        config = ROOT / f"tests/configs/{word}.json"
        subprocess.run([sys.executable, ROOT / "tests/make_model.py", config, folder], check=True)
    return str(folder)


def gguf_path(name: str, args: argparse.Namespace) -> Path:
    """Returns the file that llama.cpp serves in a race."""
    race = RACES[name]
    return Path(args.gguf, race.model if race.is_gguf else f"{name}.gguf")


def ggufs_of_stoker(part: str) -> list[str]:
    """Returns the files without which Stoker's side of a race or a script cannot be run."""
    words = [RACES[part].model] if part in RACES else " ".join(SCRIPTS[part]).split()
    return [word for word in words if word.endswith(".gguf")]


def entry(name: str, words: list[str], workloads: tuple[str, ...] = tuple(WORKLOADS)) -> Entry:
    return Entry(name, shlex.join([*words, "--host", "127.0.0.1"]) + " --port {port}", workloads)


def race_entries(name: str, args: argparse.Namespace) -> list[Entry]:
    """Returns the servers of a race, with Stoker first."""
    race = RACES[name]
    model = expand_placeholder(race.model, args)
    serve = ["serve", model, "--served-model-name", "m", "--max-model-len", "8192"]
    stoker = [sys.executable, "-m", "stoker", *serve]
    stoker += ["--kv-cache-memory-bytes", race.kv_cache_bytes]
    if race.is_int4:
        stoker.append("--quantization=int4")
    entries = [entry("Stoker", stoker)]
    flags = ["-m", str(gguf_path(name, args)), *shlex.split("-c 16384 --cache-ram 0")]
    if args.llama_server:
        entries.append(entry("llama.cpp", [args.llama_server, *flags, "-np", "16", "-kvu"]))
    # Its server fails on the text of a model with random weights.
    if args.ik_llama_server and (race.is_gguf or race.is_int4) and race.model != QWEN_SLICE:
        for workloads, own_flags in IK_LLAMA_FLAGS.items():
            words = [args.ik_llama_server, *flags, *own_flags.split()]
            entries.append(entry("ik_llama.cpp", words, workloads))
    if args.openvino_python and (args.openvino / name).is_dir():
        program = [args.openvino_python, str(ROOT / "benchmarks/serve_openvino.py")]
        entries.append(entry("OpenVINO", [*program, str(args.openvino / name)]))
    if args.vllm and not (race.is_int4 or race.is_gguf):
        one_cpu_per_core = ",".join(str(cpus[0]) for cpus in physical_cores())
        variables = [
            f"VLLM_CPU_OMP_THREADS_BIND={one_cpu_per_core}",
            "VLLM_CPU_KVCACHE_SPACE=2",
            "VLLM_NO_USAGE_STATS=1",
            "VLLM_HOST_IP=127.0.0.1",
            "GLOO_SOCKET_IFNAME=lo",
            f"PATH={Path(args.vllm).parent}:{os.environ['PATH']}",
        ]
        entries.append(entry("vLLM", ["env", *variables, args.vllm, *serve]))
    return entries


def run_race(name: str, args: argparse.Namespace) -> dict[str, Row]:
    """Prints the race as a Markdown table, and returns each server's figures."""
    text = args.text.read_text(encoding="utf-8")
    workloads = list(RACES[name].workloads)
    columns = ["start_s", *workloads, "memory_mib"]

    def print_row(label: str, row: Row) -> None:
        cells = (f"{row[column]:.2f}" for column in columns)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    print(f"| {RACES[name].title} | {' | '.join(columns)} |")
    print("|---" * (1 + len(columns)) + "|")
    rows: dict[str, Row] = {}
    entries = race_entries(name, args)
    for server, row in run_entries(
        entries, workloads, text=text, num_rounds=args.rounds, cold=False
    ):
        print_row(server, row)
        rows[server] = row
    stoker_row, *other_rows = rows.values()
    if other_rows:
        print_row("Ratio", ratios(stoker_row, other_rows))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*RACES, *SCRIPTS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--text", type=Path, default=DEFAULT_TEXT, help="WikiText-2's validation split"
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each workload in a race")
    parser.add_argument("--out", type=Path, default=ROOT / "build/bench")
    parser.add_argument("--llama-server", help="llama.cpp's program")
    parser.add_argument("--gguf", type=Path, default=Path(), help="the folder of the GGUF files")
    parser.add_argument("--ik-llama-server", help="ik_llama.cpp's program, for quantised races")
    parser.add_argument("--openvino-python", help="a Python that has openvino-genai")
    parser.add_argument(
        "--openvino", type=Path, default=Path(), help="holds its exported model for each race"
    )
    parser.add_argument("--vllm", help="vLLM's program")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"--text: no file {args.text}; give 30,000 words of prose or more")
    exit_on_sigterm()
    args.out.mkdir(parents=True, exist_ok=True)

    races_file = args.out / "races.json"
    races = json.loads(races_file.read_text()) if races_file.exists() else {}
    for part in args.only:
        print(f"\n## {part}\n")
        if absent := [name for name in ggufs_of_stoker(part) if not (args.gguf / name).exists()]:
            print(f"Skipped, since the folder of --gguf lacks {', '.join(absent)}.")
            continue
        for line in SCRIPTS.get(part, ()):
            words = [expand_placeholder(word, args) for word in shlex.split(line)]
            print("$", line)
            subprocess.run([sys.executable, *words], cwd=ROOT / "benchmarks", check=True)
        if part in RACES:
            races[part] = run_race(part, args)
            races_file.write_text(json.dumps(races, indent=1))
            charted = [name for name in RACES if name in races and name not in FAMILY_SLICES]
            if charted:
                by_title = {RACES[name].title: races[name] for name in charted}
                (args.out / "benchmarks.svg").write_text(chart(by_title))


if __name__ == "__main__":
    main()
