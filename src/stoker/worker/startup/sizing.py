"""How large the cache and the context can be, decided before any weight is read.

On a GPU, the number of pages is then revised by what the card reports.
"""

from typing import NamedTuple

from stoker.contract.errors import StartupError, size_text
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.models.config.common import ModelConfig
from stoker.weights.blueprint import Blueprint
from stoker.worker.step import images

CACHE_SHARE = 0.5  # of the memory that is free once weights and workspace are in place
STATE_SHARE = 0.3  # of the same, at most, for the recurrent states of running requests
LOGIT_ROWS = 32  # logits are computed this many rows at a time, however many a step needs
KERNEL_BYTES = 32 << 20  # the kernels' own scratch: attention's partial results, packed rows
MAX_PAGES = 2**31 // PAGE_TOKENS  # slots are int32
GPU_SHARE = 0.92  # of a card, as in vLLM
# What a rehearsal cannot see: kernels' code, graphs, torch's temporaries and its allocator's slack.
UNSEEN_BYTES = 768 << 20
COLLECTIVE_BYTES = 512 << 20  # NCCL's buffers
UNTRIED_BYTES = 256 << 20  # what a trial on the card leaves out: scoring, and fragmentation


class Sizes(NamedTuple):
    pages: int
    max_model_len: int
    slots: int


class FreeMemory(NamedTuple):
    free: int
    rehearsed: int | None = None  # on a GPU: what weights, workspace and one state should take


def workspace_bytes(settings: Settings, config: ModelConfig, plan: Blueprint) -> int:
    workspace = plan.scratch_bytes_per_token * settings.token_budget
    workspace += 2 * LOGIT_ROWS * config.vocab_size * 4 + KERNEL_BYTES
    if plan.reserved_bytes:  # a vision tower
        workspace += plan.reserved_bytes + images.CACHE_BYTES
    return workspace


def gpu_overhead(settings: Settings) -> int:
    """What a GPU holds beside the model's own buffers."""
    return UNSEEN_BYTES + COLLECTIVE_BYTES * (settings.ranks > 1)


def choose_sizes(
    settings: Settings,
    config: ModelConfig,
    plan: Blueprint,
    free: int,
    rehearsed: int | None = None,
) -> Sizes:
    """A CPU's memory is shared with other programs. A GPU's is there to be filled."""
    length, page_tokens = settings.max_model_len, settings.page_tokens
    state_bytes = 4 * plan.state_floats
    # With the first request's state; others run only if theirs fit.
    workspace = workspace_bytes(settings, config, plan) + state_bytes
    if rehearsed:
        workspace = rehearsed - plan.weight_bytes
    spare = free - plan.weight_bytes - workspace
    if spare < plan.page_bytes / CACHE_SHARE:
        raise StartupError(
            f"the model needs {size_text(plan.weight_bytes)} for {plan.description} weights and "
            f"{size_text(workspace)} of workspace, but only {size_text(free)} of memory is free"
            + "; --dtype bfloat16 halves the weights" * (plan.dtype == "float32")
            + "; a lower --max-num-batched-tokens shrinks the workspace"
            * (plan.weight_bytes < free)
            + "; --language-model-only leaves out the vision tower" * bool(plan.reserved_bytes)
            + "; --gpu-memory-utilization sets the share of the GPU that counts as free, and "
            "--tensor-parallel-size spreads the model over several" * bool(rehearsed)
        )

    needed = -(-(length or 1) // page_tokens) * plan.page_bytes
    cache = settings.kv_cache_memory_bytes
    if cache is None:  # a stated length may take more than the usual share
        states = min((settings.max_num_seqs - 1) * state_bytes, int(spare * STATE_SHARE))
        cache = min(spare, max(spare - states if rehearsed else int(spare * CACHE_SHARE), needed))
    elif cache > spare:
        raise StartupError(
            f"--kv-cache-memory-bytes asks for {size_text(cache)}, but only {size_text(spare)} is "
            f"free beside the weights; --kv-cache-memory-bytes {int(spare * 0.95)} works"
        )
    pages = min(MAX_PAGES, cache // plan.page_bytes)
    if cache < needed:
        ways = [f"--max-model-len {pages * page_tokens}"] * (pages > 0)
        ways += [f"--kv-cache-memory-bytes {needed}"] * (needed <= spare)
        raise StartupError(
            f"a context of {length or page_tokens} tokens needs {size_text(needed)} of cache, "
            f"but there is {size_text(cache)}; use {' or '.join(ways)}"
        )
    slots = settings.max_num_seqs
    if state_bytes:
        slots = min(slots, 1 + min(spare - cache, int(spare * STATE_SHARE)) // state_bytes)
    return Sizes(pages, length or min(config.context_limit, pages * page_tokens), slots)


def revised_pages(settings: Settings, plan: Blueprint, max_model_len: int, spare: int) -> int:
    """`spare` is what a card's share had left in a trial. The context is promised by now."""
    spare -= UNTRIED_BYTES
    pages = min(MAX_PAGES, max(0, spare) // plan.page_bytes)
    if (tokens := pages * settings.page_tokens) < max_model_len:
        raise StartupError(
            f"the largest step leaves {size_text(max(0, spare))} of the GPU's share for the cache, "
            f"which is too little for a context of {max_model_len} tokens; use "
            + f"--max-model-len {tokens}, " * (tokens > 0)
            + "a higher --gpu-memory-utilization or a lower --max-num-batched-tokens"
        )
    return pages
