"""Reserves the memory that a request keeps until its reply has been sent.

Each limit on a request is reasonable alone, but their product need not be: prompts times `n` times
logprobs, for example. A reservation blocks its thread until the shared budget has room, and raises
a 400 if one request would hold too much. Its `what` and `param` name the cause in that error.
"""

from stoker.contract.budget import FREE_BYTES, MemoryMeter, keep
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.scores import BYTES_PER_ENTRY

BYTES_PER_LISTED_ID = 8  # a pointer in a list
BYTES_PER_PACKED_ID = 4  # an item of an array


def reserve_memory(num_bytes: int, *, what: str, param: str) -> None:
    if num_bytes > FREE_BYTES:
        keep(num_bytes, what, param)


class PromptCollector:
    """Collects a request's prompts, and reserves each one's memory before the next is made."""

    def __init__(self, param: str) -> None:
        self.prompts: list[Prompt] = []
        self._meter = MemoryMeter(what="prompts", param=param)

    def add(self, prompt: Prompt) -> None:
        if self.prompts:  # The first prompt is free, since the context length bounds it.
            grammar = prompt.constraint.grammar if prompt.constraint else None
            num_characters = len(prompt.text or "") + len(grammar or "")
            self._meter.add(BYTES_PER_LISTED_ID * len(prompt.tokens) + num_characters)
        self.prompts.append(prompt)


def reserve_for_features(prompts: list[Prompt], bytes_per_token: int) -> None:
    """Reserves the prompts' routed experts. Each choice has them raw, in base64 and as JSON."""
    params = prompts[0].params
    num_rows = sum(len(prompt.tokens) - params.routed_experts_prompt_start for prompt in prompts)
    num_bytes = 4 * params.n * num_rows * bytes_per_token
    reserve_memory(num_bytes, what="prompts' routed experts", param="prompt")


def reserve_for_generation(prompts: list[Prompt], *, echoes_prompts: bool) -> None:
    """Reserves what running the prompts adds: their copies for `n`, and their logprobs."""
    params = prompts[0].params
    num_tokens = sum(len(prompt.tokens) for prompt in prompts)
    copied_bytes = BYTES_PER_PACKED_ID * num_tokens * (params.n - 1)
    if echoes_prompts:
        copied_bytes += params.n * sum(len(prompt.text or "") for prompt in prompts)
    reserve_memory(copied_bytes, what="prompts times n", param="n")
    if params.prompt_logprobs is not None:
        logprob_bytes = num_tokens * (params.prompt_logprobs + 1) * BYTES_PER_ENTRY
        if params.n > 1:  # The choices then share the logprobs' compressed JSON as well.
            logprob_bytes *= 2
        reserve_memory(logprob_bytes, what="prompts' log-probabilities", param="prompt")
