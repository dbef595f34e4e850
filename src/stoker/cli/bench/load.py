"""Sends the prompts on their schedule, and times each reply as a client sees it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from tqdm import tqdm

from stoker.cli.bench.prompts import Conversation, Turn
from stoker.cli.client.event_loop import run_async
from stoker.cli.client.http import CHAT, COMPLETIONS, Client, Json, ServerError


class Timing(NamedTuple):
    """The measurements of one successful request."""

    chunk_times: list[float]  # seconds from sending the request to each chunk with tokens
    num_prompt_tokens: int | None  # None if the server reports no usage
    num_cached_tokens: int
    num_output_tokens: int
    text: str
    num_inputs: int = 1  # the texts that a pooling request had embedded, or its documents


class Outcome(NamedTuple):
    """The measurements of one run at one request rate and concurrency."""

    seconds: float
    timings: list[Timing]
    errors: list[str]  # a message for each failed request
    interrupted: bool
    cpu_seconds: float = 0  # the CPU time that the client used

    @property
    def is_client_bound(self) -> bool:
        """Returns whether the event loop was so busy that it will have read tokens late."""
        return self.seconds > 1 and self.cpu_seconds > 0.8 * self.seconds


class Endpoint(Protocol):
    """The server under test, and how to word a request for it."""

    @property
    def request_fields(self) -> Json: ...

    def for_model(self, model: str) -> "Endpoint": ...

    def count_prompt_tokens(self, prompt: str) -> int | None: ...

    async def send(self, turn: Turn, history: list[Json]) -> Timing: ...


class GenerationEndpoint(NamedTuple):
    """A route that streams generated tokens."""

    client: Client
    is_chat: bool  # whether a plain prompt goes to chat completions, and not to completions
    route: str | None  # replaces the usual route
    request_fields: Json  # added to every request

    def for_model(self, model: str) -> "GenerationEndpoint":
        return self._replace(request_fields=self.request_fields | {"model": model})

    def count_prompt_tokens(self, prompt: str) -> int | None:
        """Sends the prompt, and returns its length as the server's usage reports it."""
        return run_async(self.send(Turn(prompt, max_tokens=1), history=[])).num_prompt_tokens

    async def send(self, turn: Turn, history: list[Json]) -> Timing:
        route, body = self._make_request(turn, history)
        chunk_times: list[float] = []
        texts: list[str] = []
        usage: Json = {}
        start_time = math.nan

        def start_clock() -> None:
            # Timing starts after connecting, which in a burst waits on the client's other work.
            nonlocal start_time
            start_time = time.perf_counter()

        chunks = self.client.stream(route, body, on_send=start_clock)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                elapsed = time.perf_counter() - start_time
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    texts.append(choice.get("text") or delta.get("content") or "")
                    if _carries_token(choice, is_first=not chunk_times):
                        chunk_times.append(elapsed)
        return Timing(
            chunk_times=chunk_times or [time.perf_counter() - start_time],
            num_prompt_tokens=usage.get("prompt_tokens"),
            num_cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            num_output_tokens=usage.get("completion_tokens") or len(chunk_times),
            text="".join(texts),
        )

    def _make_request(self, turn: Turn, history: list[Json]) -> tuple[str, Json]:
        """Returns the route and the body."""
        messages = history + turn.messages()
        fields = {"max_tokens": turn.max_tokens} | self.request_fields
        if self.is_chat or not isinstance(turn.content, str):
            return self.route or CHAT, {"messages": messages} | fields
        prompt = "".join(message["content"] for message in messages)
        return self.route or COMPLETIONS, {"prompt": prompt} | fields


def _carries_token(choice: Json, *, is_first: bool) -> bool:
    """Returns whether a streamed choice counts as a token's arrival.

    A token may decode to no text, so an empty chunk counts too, unless it only opens the reply
    with a role or closes it with a finish reason.
    """
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for name, value in delta.items() if name != "role"):
        return True
    opens_reply = is_first and delta.get("role")
    return not opens_reply and not choice.get("finish_reason")


def run_load(
    endpoints: Iterator[Endpoint],
    conversations: list[Conversation],
    *,
    intervals: Sequence[float],
    max_concurrency: int | None = None,
    progress_label: str | None = None,
) -> Outcome:
    """Runs each conversation as an asyncio task. After Ctrl-C, it returns what had finished.

    Each goes to the next of the `endpoints`. `intervals` are the seconds from each conversation's
    start to the next one's.
    """
    timings: list[Timing] = []
    errors: list[str] = []
    may_start = asyncio.Semaphore(max_concurrency or len(conversations))

    async def converse(endpoint: Endpoint, conversation: Conversation) -> None:
        history: list[Json] = []
        try:
            for turn in conversation:
                timing = await endpoint.send(turn, history)
                timings.append(timing)
                history += [*turn.messages(), {"role": "assistant", "content": timing.text}]
        except ServerError as error:
            errors.append(str(error))
        finally:
            may_start.release()
        progress.update()

    async def converse_on_schedule() -> None:
        tasks = []
        due = time.perf_counter()
        for conversation, interval in zip(conversations, intervals, strict=True):
            # Even a sleep of zero lets the earlier requests make progress, so that they do not
            # wait until all the later ones have been prepared.
            await asyncio.sleep(max(0, due - time.perf_counter()))
            await may_start.acquire()
            tasks.append(asyncio.create_task(converse(next(endpoints), conversation)))
            due += interval
        # Unlike `gather`, `wait` returns at once on Ctrl-C, so closing the streams is not timed.
        await asyncio.wait(tasks)
        for task in tasks:
            task.result()

    async def measure() -> Outcome:
        interrupted = False
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        try:
            await converse_on_schedule()
        except asyncio.CancelledError:
            interrupted = True
        return Outcome(
            seconds=time.perf_counter() - start_time,
            timings=timings.copy(),
            errors=errors.copy(),
            interrupted=interrupted,
            cpu_seconds=time.process_time() - start_cpu_time,
        )

    with tqdm(
        desc=progress_label,
        total=len(conversations),
        unit="prompt",
        leave=False,
        disable=None if progress_label else True,  # None shows the bar only in a terminal.
    ) as progress:
        return run_async(measure())
