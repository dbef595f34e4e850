"""Measures decoding speed with and without speculation, in this process, and checks every token.

python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct '{"method": "ngram"}'

The two workers take turns every few tokens, so that a drift in the machine's speed hits both alike.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

from stoker.contract.messages import Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.tokenizer.tokenizer import Tokenizer
from stoker.worker.loop import Worker

TURN_TOKENS = 16
REST_SECONDS = 0.005  # for the other worker's threads to stop spinning
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
# This Python text is a file of its own, so that the prompt stays the same as the code changes.
FILE = Path(__file__).with_name("rewrite_prompt.txt").read_text()
FENCE = "```python\n"
EDIT = f"{FENCE}{FILE}```\nRename the variable `log` to `output`. Reply with the whole file only."
TOPICS = [
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain why the Roman Republic came to an end.",
    "Write a letter to a friend about your first week in a new city.",
]
PROSE = [CHAT.format(each) for each in TOPICS]


class Task(NamedTuple):
    prompts: list[str]
    temperature: float
    max_tokens: int
    concurrency: int = 1


TASKS = {
    # The reply begins with a fence, because otherwise a small model talks about the file first.
    "rewrite": Task([CHAT.format(EDIT) + FENCE], temperature=0, max_tokens=400),
    "prose": Task(PROSE, temperature=0, max_tokens=160),
    "prose-sampled": Task(PROSE, temperature=0.8, max_tokens=160),
    "prose-16": Task(PROSE * 6, temperature=0.8, max_tokens=64, concurrency=16),
}


class Runner:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.replies: dict[int, list[int]] = {}
        self.tokens = self.drafted = self.accepted = 0
        self.seconds = 0.0

    def begin(self, requests: list[Request]) -> None:
        """Runs the requests up to their first tokens, which is not timed."""
        for request in requests:
            self.worker.handle(Submit(request))
        while any(request.id not in self.replies for request in requests):
            for output in self.worker.run(self.worker.schedule()).outputs:
                self.replies.setdefault(output.id, []).extend(output.tokens)

    def take_turn(self, tokens: int) -> None:
        time.sleep(REST_SECONDS)
        goal = self.tokens + tokens
        began = time.perf_counter()
        while self.tokens < goal and not self.worker.is_idle:
            for output in self.worker.run(self.worker.schedule()).outputs:
                self.replies[output.id] += output.tokens
                self.tokens += len(output.tokens)
                self.drafted += output.drafted
                self.accepted += len(output.tokens) - 1
        self.seconds += time.perf_counter() - began


def race(workers: list[Worker], tokenizer: Tokenizer, task: Task) -> list[Runner]:
    params = SamplingParams(temperature=task.temperature, max_tokens=task.max_tokens)
    encoded = [tokenizer.encode(each, add_special_tokens=False) for each in task.prompts]
    stops = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    requests = [
        Request(id=n, tokens=ids, prompt_length=len(ids), params=params, seed=n, stop_tokens=stops)
        for n, ids in enumerate(encoded)
    ]
    runners = [Runner(worker) for worker in workers]
    for first in range(0, len(requests) - task.concurrency + 1, task.concurrency):
        for runner in runners:
            runner.begin(requests[first : first + task.concurrency])
        while busy := [runner for runner in runners if not runner.worker.is_idle]:
            furthest_behind = min(busy, key=lambda runner: runner.tokens)
            furthest_behind.take_turn(TURN_TOKENS * task.concurrency // 2)
    return runners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that reads ChatML")
    parser.add_argument("config", type=json.loads, help="as for --speculative-config")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--show", action="store_true", help="print the replies")
    args = parser.parse_args()

    folder = resolve(Settings(model=args.model)).folder
    common = {"model": args.model, "quantization": args.quantization, "max_model_len": 1024}
    common["kv_cache_memory_bytes"] = 1 << 30
    configs: list[dict[str, object]] = [{}, args.config]
    workers = [
        Worker.alone(Settings(**common, speculative_config=config), folder) for config in configs
    ]
    tokenizer = Tokenizer(folder)
    print(f"{'':14}{'tokens':>8}{'plain/s':>9}{'with/s':>9}{'ratio':>7}{'drafted':>9}{'right':>7}")
    for task in args.tasks:
        plain, drafting = race(workers, tokenizer, TASKS[task])
        if plain.replies != drafting.replies:
            sys.exit(f"{task}: speculation changed a token")
        before, after = (each.tokens / each.seconds for each in (plain, drafting))
        print(
            f"{task:14}{plain.tokens:8}{before:9.1f}{after:9.1f}{after / before:7.2f}"
            f"{drafting.drafted:9}{drafting.accepted:7}",
            flush=True,
        )
        for reply in plain.replies.values() if args.show else ():
            print(tokenizer.decode(reply))


if __name__ == "__main__":
    main()
