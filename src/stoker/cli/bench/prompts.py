"""What a benchmark sends. Made-up prompts need no tokenizer: the server says what a word costs."""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from stoker.cli.client.http import Json
from stoker.cli.client.jsonl import json_lines
from stoker.contract.errors import StartupError

DATASETS = ("random", "prefix_repetition", "multi-turn", "custom")
DEFAULT_PROMPTS = 32
MOST_WORDS = 10**8  # in all the prompts of one run
_LENGTH_FIELDS = ("output_tokens", "max_completion_tokens", "max_tokens")  # of a file's line

# Each is one token in nearly every vocabulary, and all cost the same in one of bytes.
_WORDS = """
    able also area away back ball bank base bear best bill bird blue boat body book both call
    card care case city club cold come cost dark data deal deep door down draw drop each east easy
    edge even face fact fall farm fast feel file film find fine fire fish five food foot form four
    free full game girl give goal gold good grow hair half hand hard head hear heat help high hill
    hold home hope hour idea iron join jump keep kind king lake land last late lead left life line
    list live long look love main make mark meet milk mind moon move much name near need news next
    note open page park part past path plan play pull race rain read real rest rich ring rise road
    rock role room rule safe salt seat ship shop show side sign size slow snow soft song star step
    stop sure take talk team tell test time town tree true turn type unit view walk wall warm wave
    week west wide wind wood word work year""".split()


class Turn(NamedTuple):
    content: str | list[Json]  # a text, or whole messages
    max_tokens: int


Conversation = list[Turn]  # each turn is sent after the replies to those before it


class Prompts:
    def __init__(self, args: argparse.Namespace, chance: random.Random) -> None:
        """Finds the mistakes in a file before any request is sent."""
        self._args, self._chance, self._kind = args, chance, args.dataset_name
        self._output = args.output_len or 128
        self._tokens_per_word, self._overhead = 1.0, 0.0
        if (self._kind == "custom") != bool(args.dataset_path):
            raise StartupError("--dataset-name custom and --dataset-path go together")
        self._saved = list(self._read(args.dataset_path)) if args.dataset_path else []
        if args.dataset_path and not self._saved:
            raise StartupError(f"{args.dataset_path} holds no prompts")

    def calibrate(self, prompt_tokens: Callable[[str], int | None]) -> None:
        """Two short requests tell what a word costs, and what the template adds."""
        few = prompt_tokens(self._words(4))
        if few and not self._saved and (more := prompt_tokens(self._words(24))) and more > few:
            self._tokens_per_word = (more - few) / 20
            self._overhead = few - 4 * self._tokens_per_word

    def make(self, count: int | None) -> list[Conversation]:
        args, kind = self._args, self._kind
        if self._saved:
            lines = itertools.islice(itertools.cycle(self._saved), count or len(self._saved))
            return [[turn] for turn in lines]
        count, turns = count or DEFAULT_PROMPTS, args.num_turns if kind == "multi-turn" else 1
        new = args.input_len or (1024 if kind == "random" else 256)
        shared = 256 * (kind == "prefix_repetition") if args.prefix_len is None else args.prefix_len
        if count * (turns * new + shared) > MOST_WORDS:
            raise StartupError(f"the prompts would add up to over {MOST_WORDS} tokens")
        groups = args.prefix_repetition_num_prefixes if kind == "prefix_repetition" else 1
        prefixes = [self._text(shared) if shared else "" for _ in range(min(count, groups))]
        return [
            [
                self._turn(prefix * (turn == 0), new - self._overhead * (turn == 0))
                for turn in range(turns)
            ]
            for prefix in itertools.islice(itertools.cycle(prefixes), count)
        ]

    def _turn(self, prefix: str, tokens: float) -> Turn:
        spread = self._args.random_range_ratio
        more, longer = (self._chance.uniform(1 - spread, 1 + spread) for _ in range(2))
        return Turn(prefix + self._text(tokens * more), max(1, round(self._output * longer)))

    def _text(self, tokens: float) -> str:
        return self._words(max(1, round(tokens / self._tokens_per_word)))

    def _words(self, count: int) -> str:
        return " " + " ".join(self._chance.choices(_WORDS, k=count))

    def _read(self, path: Path) -> Iterator[Turn]:
        """A line of a batch file will do, too."""
        for number, fields, fault in json_lines(path):
            fields = fields["body"] if isinstance(fields.get("body"), dict) else fields
            content = fields.get("messages") or fields.get("prompt")
            own = next(filter(None, map(fields.get, _LENGTH_FIELDS)), self._output)
            length = str(self._args.output_len or own).removesuffix(".0")
            if not fault and not isinstance(content, list if fields.get("messages") else str):
                fault = "it needs `prompt`, a string, or `messages`, a list"
            if not fault and not (length.isdecimal() and len(length) < 10):
                fault = f"{', '.join(_LENGTH_FIELDS)} must be whole numbers"
            if fault or not content:
                raise StartupError(f"{path}, line {number}: {fault or 'the prompt is empty'}")
            yield Turn(content, int(length))
