"""Decides how large the cache and the context can be, before any weight is read.

On a GPU, the number of pages is then revised by what a trial of the steps leaves free.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.contract.errors import StartupError, size_text
from stoker.contract.settings import Settings
from stoker.worker.startup.cache_layout import CacheLayout, PagesPerGroup
from stoker.worker.startup.declaration import Declaration, max_step_rows
from stoker.worker.step import images
from stoker.worker.step.model_runner import LOGIT_ROWS

CACHE_SHARE = 0.5  # of the memory that is free once weights and workspace are in place
STATE_SHARE = 0.3  # of the same, at most, for the recurrent states of running requests
KERNEL_BYTES = 32 << 20  # the kernels' own scratch: attention's partial results, and packed rows
GPU_SHARE = 0.92  # of a GPU's memory, as in vLLM
# A dry run cannot see the kernels' code, graphs, torch's temporaries or its allocator's slack.
UNSEEN_BYTES = 768 << 20
COLLECTIVE_BYTES = 512 << 20  # NCCL's buffers
UNTRIED_BYTES = 256 << 20  # A trial on the GPU leaves out scoring, and fragmentation.


class Sizes(NamedTuple):
    pages: PagesPerGroup
    max_model_len: int
    num_slots: int

    @classmethod
    def common(cls, choices: Sequence["Sizes"]) -> "Sizes":
        """Returns the largest sizes that all of these ranks can hold."""
        return cls(
            pages=fewest_pages([each.pages for each in choices]),
            max_model_len=min(each.max_model_len for each in choices),
            num_slots=min(each.num_slots for each in choices),
        )


def fewest_pages(choices: Sequence[PagesPerGroup]) -> PagesPerGroup:
    return tuple(min(counts) for counts in zip(*choices, strict=True))


class FreeMemory(NamedTuple):
    free: int
    # On a GPU, a dry run has shown what weights, workspace and one sequence's state should take.
    gpu_needs: int | None = None
    cache_share: float = CACHE_SHARE


def workspace_bytes(settings: Settings, declaration: Declaration) -> int:
    manifest = declaration.manifest
    num_rows = max_step_rows(settings, declaration.model.config)
    nbytes = manifest.scratch_bytes_per_token * num_rows + manifest.workspace_bytes
    # The head and the sampler have a buffer of logits each.
    logits_bytes = 2 * 4 * LOGIT_ROWS * declaration.model.head.vocab_size
    return nbytes + logits_bytes + KERNEL_BYTES + image_cache_bytes(declaration)


def image_cache_bytes(declaration: Declaration) -> int:
    if not declaration.manifest.has_vision_tower:
        return 0
    config = declaration.model.config
    return images.tile_limits(config).held * images.feature_bytes(config)


def gpu_overhead(settings: Settings) -> int:
    """Returns what a GPU holds beside the model's own buffers."""
    return UNSEEN_BYTES + (COLLECTIVE_BYTES if settings.ranks > 1 else 0)


def choose_sizes(settings: Settings, declaration: Declaration, memory: FreeMemory) -> Sizes:
    """A CPU's memory is shared with other programs, but a GPU's is there to be filled."""
    manifest = declaration.manifest
    layout = CacheLayout(settings, manifest)
    state_bytes = manifest.state_bytes
    spare = _spare_bytes(settings, declaration, memory)
    default_length = declaration.model.config.default_max_model_len
    if declaration.model.config.is_encoder:  # It caches nothing, and only a warm-up names a page.
        return Sizes((1,), settings.max_model_len or default_length, settings.max_num_seqs)
    most_for_states = int(spare * STATE_SHARE)

    context_bytes = layout.nbytes(layout.for_one_request(settings.max_model_len or 1))
    cache_bytes = settings.kv_cache_memory_bytes
    if cache_bytes is None:
        if memory.gpu_needs:
            usual = spare - min((settings.max_num_seqs - 1) * state_bytes, most_for_states)
        else:
            usual = int(spare * memory.cache_share)
        cache_bytes = min(spare, max(usual, context_bytes))  # A stated length may take more.
    elif cache_bytes > spare:
        raise StartupError(
            f"--kv-cache-memory-bytes asks for {size_text(cache_bytes)}, but only "
            f"{size_text(spare)} is free beside the weights; "
            f"--kv-cache-memory-bytes {int(spare * 0.95)} works"
        )
    pages = layout.divide(cache_bytes, settings.max_model_len)
    num_tokens = pages[0] * settings.page_tokens
    if cache_bytes < context_bytes:
        remedies = [f"--max-model-len {num_tokens}"] if num_tokens else []
        if context_bytes <= spare:
            remedies.append(f"--kv-cache-memory-bytes {context_bytes}")
        raise StartupError(
            f"a context of {settings.max_model_len or settings.page_tokens} tokens needs "
            f"{size_text(context_bytes)} of cache, but there is {size_text(cache_bytes)}; "
            f"use {' or '.join(remedies)}"
        )

    num_slots = settings.max_num_seqs
    if state_bytes:
        num_slots = min(num_slots, 1 + min(spare - cache_bytes, most_for_states) // state_bytes)
    return Sizes(pages, settings.max_model_len or min(default_length, num_tokens), num_slots)


def revised_pages(declaration: Declaration, spare: int) -> PagesPerGroup:
    """`spare` is what a trial left of the GPU's share. The context's length is promised by now."""
    spare = max(0, spare - UNTRIED_BYTES)
    pages = declaration.cache_layout.divide(spare, declaration.max_model_len)
    num_tokens = pages[0] * declaration.settings.page_tokens
    if num_tokens < declaration.max_model_len:
        shorter = f"--max-model-len {num_tokens}, " if num_tokens else ""
        raise StartupError(
            f"the largest step leaves {size_text(spare)} of the GPU's share for the cache, which "
            f"is too little for a context of {declaration.max_model_len} tokens; use {shorter}"
            "a higher --gpu-memory-utilization or a lower --max-num-batched-tokens"
        )
    return pages


def _spare_bytes(settings: Settings, declaration: Declaration, memory: FreeMemory) -> int:
    """Returns what weights, workspace and the first request's state leave for the rest."""
    manifest = declaration.manifest
    weight_bytes = manifest.weight_bytes
    if memory.gpu_needs:
        workspace = memory.gpu_needs - weight_bytes
    else:
        workspace = workspace_bytes(settings, declaration) + manifest.state_bytes
    spare = memory.free - weight_bytes - workspace
    if spare >= sum(map(manifest.page_bytes_of, manifest.cache_groups)) / CACHE_SHARE:
        return spare

    clauses = [
        f"the model needs {size_text(weight_bytes)} for {declaration.weight_formats} weights and "
        f"{size_text(workspace)} of workspace, but only {size_text(memory.free)} of memory is free"
    ]
    if declaration.model.store.dtype == "float32":
        clauses.append("--dtype bfloat16 halves the weights")
    if weight_bytes < memory.free:
        is_for_one_input = max_step_rows(settings, declaration.model.config) > settings.token_budget
        limit = "--max-model-len" if is_for_one_input else "--max-num-batched-tokens"
        clauses.append(f"a lower {limit} shrinks the workspace")
    if manifest.has_vision_tower:
        clauses.append("--language-model-only leaves out the vision tower")
    if memory.gpu_needs:
        clauses.append(
            "--gpu-memory-utilization sets the share of the GPU that counts as free, and "
            "--tensor-parallel-size spreads the model over several"
        )
    raise StartupError("; ".join(clauses))
