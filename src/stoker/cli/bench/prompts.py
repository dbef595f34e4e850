"""The prompts of a benchmark, read from a file or made up of random words.

Made-up prompts need no tokenizer, because the server's usage tells how many tokens a word takes.
"""

import argparse
import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stoker.cli.client.http import Json
from stoker.cli.client.jsonl import Line, json_lines
from stoker.contract.errors import StartupError

DATASETS = ("random", "random-rerank", "prefix_repetition", "multi-turn", "custom")
DEFAULT_NUM_PROMPTS = 32
DEFAULT_OUTPUT_LEN = 128
MAX_TOTAL_TOKENS = 10**8  # in all the prompts of one run
# A line of a file may give its reply's length in any of these fields. The first one wins.
_LENGTH_FIELDS = ("output_tokens", "max_completion_tokens", "max_tokens")

# Each word is one token in nearly every vocabulary. All have four letters, so that they are also
# equally long for a tokenizer that has only single bytes.
_WORD_LIST = """
    able also area away back ball bank base bear best bill bird blue boat body book both call
    card care case city club cold come cost dark data deal deep door down draw drop each east easy
    edge even face fact fall farm fast feel file film find fine fire fish five food foot form four
    free full game girl give goal gold good grow hair half hand hard head hear heat help high hill
    hold home hope hour idea iron join jump keep kind king lake land last late lead left life line
    list live long look love main make mark meet milk mind moon move much name near need news next
    note open page park part past path plan play pull race rain read real rest rich ring rise road
    rock role room rule safe salt seat ship shop show side sign size slow snow soft song star step
    stop sure take talk team tell test time town tree true turn type unit view walk wall warm wave
    week west wide wind wood word work year"""
_WORDS = _WORD_LIST.split()


class Turn(NamedTuple):
    content: str | list[Json]  # a plain prompt, or a list of chat messages
    max_tokens: int = 0
    # A pooling request's further inputs. To rerank, `content` is the query of these documents.
    more_texts: tuple[str, ...] = ()

    def messages(self) -> list[Json]:
        if isinstance(self.content, str):
            return [{"role": "user", "content": self.content}]
        return self.content


Conversation = list[Turn]  # Each turn is sent once the one before it has been answered.


class Dataset:
    """Makes the conversations that the flags in `args` describe."""

    def __init__(self, args: argparse.Namespace, rng: random.Random) -> None:
        """Reads `--dataset-path` now, so that its mistakes show before any request is sent."""
        if (args.dataset_name == "custom") != bool(args.dataset_path):
            raise StartupError("--dataset-name custom and --dataset-path go together")
        self._args = args
        self._rng = rng
        self._tokens_per_word = 1.0
        self._template_tokens = 0.0  # what the chat template and special tokens add to a prompt
        self._file_turns: list[Turn] = []
        if args.dataset_path:
            self._file_turns = _read_turns(args.dataset_path, args.output_len)

    def calibrate(self, count_tokens: Callable[[str], int | None], *, long_words: int) -> None:
        """Finds the tokens per word and the template's length, from two short requests.

        The first is sent even for a file of prompts, to check that the server answers.
        """
        short_words = 4
        short_tokens = count_tokens(self._random_words(short_words))
        if not short_tokens or self._file_turns:
            return
        long_tokens = count_tokens(self._random_words(long_words))
        if long_tokens and long_tokens > short_tokens:
            self._tokens_per_word = (long_tokens - short_tokens) / (long_words - short_words)
            self._template_tokens = short_tokens - short_words * self._tokens_per_word

    def sample(self, num_prompts: int | None) -> list[Conversation]:
        """Returns new random conversations, or the file's lines, repeated if there are too few."""
        if self._args.dataset_name == "random-rerank":
            return self._random_rerank_requests(num_prompts or DEFAULT_NUM_PROMPTS)
        if not self._file_turns:
            return self._batched(self._random_conversations(num_prompts or DEFAULT_NUM_PROMPTS))
        repeated = itertools.cycle(self._file_turns)
        return [[next(repeated)] for _ in range(num_prompts or len(self._file_turns))]

    def _random_conversations(self, num_prompts: int) -> list[Conversation]:
        args = self._args
        num_turns = args.num_turns if args.dataset_name == "multi-turn" else 1
        input_len = args.input_len or (1024 if args.dataset_name == "random" else 256)
        if args.dataset_name == "prefix_repetition":
            prefix_len = 256 if args.prefix_len is None else args.prefix_len
            num_prefixes = min(num_prompts, args.prefix_repetition_num_prefixes)
        else:
            prefix_len = args.prefix_len or 0
            num_prefixes = 1
        _check_total_tokens(num_prompts * (num_turns * input_len + prefix_len))

        prefixes = [
            self._random_text(prefix_len) if prefix_len else "" for _ in range(num_prefixes)
        ]
        conversations = []
        for prefix in itertools.islice(itertools.cycle(prefixes), num_prompts):
            first_turn = self._random_turn(input_len - self._template_tokens, prefix)
            later_turns = [self._random_turn(input_len) for _ in range(num_turns - 1)]
            conversations.append([first_turn, *later_turns])
        return conversations

    def _batched(self, conversations: list[Conversation]) -> list[Conversation]:
        """Joins each `--random-batch-size` prompts into one pooling request."""
        if self._args.random_batch_size == 1:
            return conversations
        batches = self._batches([str(turn.content) for (turn,) in conversations])
        return [[Turn(batch[0], more_texts=batch[1:])] for batch in batches]

    def _random_rerank_requests(self, num_documents: int) -> list[Conversation]:
        """Returns batches of documents for one query.

        A cross-encoder's pair has `--input-len` tokens. Under `--no-reranker` each text has.
        """
        args = self._args
        input_len = args.input_len or 1024
        _check_total_tokens(num_documents * input_len)
        # The calibration's query of one word is among the template's tokens.
        special_tokens = max(0.0, self._template_tokens - 1)
        if args.no_reranker:
            text_len = input_len - special_tokens / 2
        else:
            text_len = (input_len - special_tokens) / 2
        query = self._random_text(text_len)
        documents = [str(self._random_turn(text_len).content) for _ in range(num_documents)]
        return [[Turn(query, more_texts=batch)] for batch in self._batches(documents)]

    def _batches(self, texts: list[str]) -> list[tuple[str, ...]]:
        size = self._args.random_batch_size
        return [tuple(texts[start : start + size]) for start in range(0, len(texts), size)]

    def _random_turn(self, input_len: float, prefix: str = "") -> Turn:
        ratio = self._args.random_range_ratio
        input_scale = self._rng.uniform(1 - ratio, 1 + ratio)
        output_scale = self._rng.uniform(1 - ratio, 1 + ratio)
        output_len = self._args.output_len or DEFAULT_OUTPUT_LEN
        return Turn(
            content=prefix + self._random_text(input_len * input_scale),
            max_tokens=max(1, round(output_len * output_scale)),
        )

    def _random_text(self, num_tokens: float) -> str:
        return self._random_words(max(1, round(num_tokens / self._tokens_per_word)))

    def _random_words(self, num_words: int) -> str:
        return " " + " ".join(self._rng.choices(_WORDS, k=num_words))


def _check_total_tokens(num_tokens: int) -> None:
    if num_tokens > MAX_TOTAL_TOKENS:
        raise StartupError(f"the prompts would add up to over {MAX_TOTAL_TOKENS} tokens")


def _read_turns(path: Path, output_len: int | None) -> list[Turn]:
    """Returns a turn for each line. If `output_len` is given, it overrides the lines' lengths."""
    turns = []
    for line in json_lines(path):
        try:
            turns.append(_parse_turn(line, output_len))
        except ValueError as error:
            raise StartupError(f"{path}, line {line.number}: {error}") from None
    if not turns:
        raise StartupError(f"{path} holds no prompts")
    return turns


def _parse_turn(line: Line, output_len: int | None) -> Turn:
    if line.error:
        raise ValueError(line.error)
    fields = line.fields
    if isinstance(fields.get("body"), dict):  # This is a line of a `run-batch` input.
        fields = fields["body"]
    if not (fields.get("messages") or fields.get("prompt")):
        match fields:
            case {"query": query, "documents": [*documents]}:
                return _pooling_turn([query, *documents])
            case {"input": texts}:
                return _pooling_turn(texts if isinstance(texts, list) else [texts])

    content = fields.get("messages") or fields.get("prompt")
    expected_type = list if fields.get("messages") else str
    if not isinstance(content, expected_type):
        raise ValueError("it needs `prompt`, a string, or `messages`, a list")

    stated_lengths = (fields[name] for name in _LENGTH_FIELDS if fields.get(name))
    length = output_len or next(stated_lengths, DEFAULT_OUTPUT_LEN)
    digits = str(length).removesuffix(".0")  # Exported tables also write 128 as 128.0 or "128".
    if not digits.isdecimal() or len(digits) > 9:
        raise ValueError(f"{', '.join(_LENGTH_FIELDS)} must be whole numbers")
    if not content:
        raise ValueError("the prompt is empty")
    return Turn(content, max_tokens=int(digits))


def _pooling_turn(texts: list[object]) -> Turn:
    strings = [text for text in texts if isinstance(text, str) and text]
    if not strings or len(strings) < len(texts):
        raise ValueError("`input`, `query` and `documents` must hold strings that are not empty")
    return Turn(strings[0], DEFAULT_OUTPUT_LEN, more_texts=tuple(strings[1:]))
