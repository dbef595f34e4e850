"""Sends the prompts on their schedule, and times each reply as a client sees it."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tqdm import tqdm

from stoker.cli.bench.prompts import Conversation, Turn
from stoker.cli.client.http import CHAT, COMPLETIONS, Client, Json, ServerError
from stoker.cli.client.threads import concurrently


class Timing(NamedTuple):
    times: list[float]  # of each chunk with tokens, in seconds since the request was sent
    prompt_tokens: int | None  # None if the server reports no usage
    cached_tokens: int
    output_tokens: int
    text: str


class Outcome(NamedTuple):
    seconds: float
    timings: list[Timing]
    errors: list[str]
    interrupted: bool


class Target(NamedTuple):
    client: Client
    chat: bool
    route: str | None
    fields: Json  # of every request

    def prompt_tokens(self, text: str) -> int | None:
        return self.ask([], Turn(text, 1)).prompt_tokens

    def ask(self, earlier: list[Json], turn: Turn) -> Timing:
        messages = earlier + _messages(turn)
        if self.chat or not isinstance(turn.content, str):
            route, body = CHAT, dict[str, object](messages=messages)
        else:
            route, body = COMPLETIONS, {"prompt": "".join(each["content"] for each in messages)}
        body |= {"max_tokens": turn.max_tokens} | self.fields
        times: list[float] = []
        texts: list[str] = []
        usage: Json = {}
        began = time.perf_counter()
        for chunk in self.client.stream(self.route or route, body):
            now, usage = time.perf_counter() - began, chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                texts.append(choice.get("text") or delta.get("content") or "")
                said = texts[-1] or any(value for name, value in delta.items() if name != "role")
                # A token may have no text, but an empty chunk that opens or ends a reply is none.
                if said or not (choice.get("finish_reason") or (delta.get("role") and not times)):
                    times.append(now)
        return Timing(
            times or [time.perf_counter() - began],
            usage.get("prompt_tokens"),
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            usage.get("completion_tokens") or len(times),
            "".join(texts),
        )


def run_load(
    target: Target,
    work: list[Conversation],
    gaps: Sequence[float],
    limit: int | None,
    label: str | None,
) -> Outcome:
    """`gaps` are the seconds from each arrival to the next. A label brings a progress bar."""

    def arrivals() -> Iterator[Conversation]:
        due = began
        for conversation, gap in zip(work, gaps, strict=True):
            time.sleep(max(0, due - time.perf_counter()))
            yield conversation
            due += gap

    def converse(conversation: Conversation) -> None:
        history: list[Json] = []
        try:
            for turn in conversation:
                timings.append(timing := target.ask(history, turn))
                history += [*_messages(turn), {"role": "assistant", "content": timing.text}]
        except ServerError as error:
            errors.append(str(error))

    timings: list[Timing] = []
    errors: list[str] = []
    interrupted = False
    with tqdm(
        desc=label, total=len(work), unit="prompt", leave=False, disable=not label or None
    ) as bar:
        began = time.perf_counter()
        try:
            for _ in concurrently(converse, arrivals(), limit):
                bar.update()
        except KeyboardInterrupt:
            interrupted = True
        return Outcome(time.perf_counter() - began, timings.copy(), errors.copy(), interrupted)


def _messages(turn: Turn) -> list[Json]:
    text = turn.content
    return [{"role": "user", "content": text}] if isinstance(text, str) else text
