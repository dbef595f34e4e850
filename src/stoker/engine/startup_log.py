"""The log lines and the progress bar that a user sees while the engine starts."""

import logging
import math
import sys
import time
from typing import Any

from stoker.contract.errors import size_text
from stoker.contract.messages import Capacity, Loading
from stoker.contract.pooling import PoolingModel
from stoker.contract.settings import Settings

LOG_FILE_BAR_SECONDS = 10  # between two copies of the progress bar, if stderr is not a terminal
MAPPING_BAR_SECONDS = 1

log = logging.getLogger("stoker")


class StartupLog:
    def __init__(self, settings: Settings) -> None:
        self.worker_phases: dict[str, float] = {}  # the seconds that each phase took in a worker
        self._settings = settings
        self._began_at = time.monotonic()
        self._progress_bar: Any = None
        self._bar_due_at = math.inf

    def log_capacity(
        self, capacity: Capacity, *, parsers: str, pooling: PoolingModel | None
    ) -> None:
        """Describes what is about to be loaded."""
        log.info(
            "Model: %s, %s of %s weights, on %s",
            self._settings.model,
            size_text(capacity.weight_bytes),
            capacity.dtype,
            capacity.backend,
        )
        if capacity.machine_use:
            has_peers = self._settings.ranks * self._settings.data_parallel_size > 1
            log.info(
                "Threads%s: %s", " of the first rank" if has_peers else "", capacity.machine_use
            )
        if capacity.paged_bytes:
            log.warning(
                "The weights do not fit in memory, so the experts (%s) are paged in from the disk "
                "as steps need them. `stoker plan` says how much stays there, and at what cost.",
                size_text(capacity.paged_bytes),
            )
        if self._settings.model_impl == "transformers":
            log.warning(
                "transformers computes this model, which is the slower path, and a reply's last "
                "bits may depend on its batch"
            )
        if pooling and pooling.is_encoder:
            log.info("Cache: none, since an encoder computes each input in one step")
        else:
            log.info("Cache: up to %s, committed as it is used", self._cache_size(capacity))
        if capacity.state_bytes:
            is_limited = capacity.slots < self._settings.max_num_seqs
            log.info(
                "State: %s for each of %d running requests%s",
                size_text(capacity.state_bytes),
                capacity.slots,
                " (all that fit in memory)" if is_limited else "",
            )
        if capacity.why_no_gpu:
            log.warning("Serving on the CPU, because %s", capacity.why_no_gpu)
        if capacity.why_slower_kernels:
            log.warning("Using slower kernels, because %s", capacity.why_slower_kernels)
        if capacity.checks_kernels:
            log.info("Kernels: new on this GPU, so each is checked against its reference this once")
        if pooling:
            log.info("Pooling: %s", pooling.summary)
        else:
            log.info("Parsers: %s", parsers)
        self._log_context_length(capacity, pooling)

    def log_images_off(self, reason: str) -> None:
        log.warning("Images are turned off, and only text is served: %s", reason)

    def begin_loading(self, capacity: Capacity) -> None:
        """Mapping is usually quicker than importing tqdm, so it gets a bar only if it lasts."""
        if capacity.is_cached:
            log.info("Loading weights from the weight cache")
            self._bar_due_at = time.monotonic() + MAPPING_BAR_SECONDS
        else:
            self._open_progress_bar(capacity.weight_bytes)

    def _open_progress_bar(self, weight_bytes: int) -> None:
        from tqdm import tqdm  # importing it at the top would delay the start of the workers

        # A terminal's bar is erased at the end, and a log file gets only a few copies of it.
        is_terminal = sys.stderr.isatty()
        options: Any = {"leave": False} if is_terminal else {"mininterval": LOG_FILE_BAR_SECONDS}
        self._progress_bar = tqdm(
            desc="Loading weights", total=weight_bytes, unit="B", unit_scale=True, **options
        )

    def show_progress(self, message: Loading) -> None:
        """Moves the bar forward only, so that it follows the replica that is furthest ahead."""
        if time.monotonic() > self._bar_due_at and message.done < message.total:
            self._bar_due_at = math.inf
            self._open_progress_bar(message.total)
        if self._progress_bar is not None:
            self._progress_bar.update(max(0, message.done - self._progress_bar.n))

    def close_progress_bar(self) -> None:
        self._bar_due_at = math.inf
        if self._progress_bar is not None:
            self._progress_bar.close()
            self._progress_bar = None

    def log_measured_cache(self, capacity: Capacity) -> None:
        log.info("Cache: %s, as measured on the GPU", self._cache_size(capacity))

    def log_phases(self) -> None:
        """Says where the time of the start went."""
        total_seconds = time.monotonic() - self._began_at
        other_seconds = max(0, total_seconds - sum(self.worker_phases.values()))
        phases = {"imports and downloads": other_seconds} | self.worker_phases
        parts = [f"{name} {seconds:.2f} s" for name, seconds in phases.items()]
        log.info("Start: %s", ", ".join(parts))

    def _cache_size(self, capacity: Capacity) -> str:
        num_tokens = capacity.pages * self._settings.page_tokens
        return f"{size_text(capacity.cache_bytes)} for {num_tokens} tokens"

    def _log_context_length(self, capacity: Capacity, pooling: PoolingModel | None) -> None:
        if self._settings.max_model_len is not None:
            log.info("Context: %d tokens", capacity.max_model_len)
        elif capacity.max_model_len == capacity.model_limit:
            log.info("Context: max_model_len is %d, the model's own limit", capacity.max_model_len)
        elif pooling and capacity.max_model_len == pooling.max_seq_length:
            log.info(
                "Context: max_model_len is %d, the length that the model's files state. "
                "--max-model-len raises it as far as %d.",
                capacity.max_model_len,
                capacity.model_limit,
            )
        elif capacity.max_model_len == capacity.default_max_model_len:
            log.info(
                "Context: max_model_len is %d, the most that needs no longer RoPE. "
                "--max-model-len raises it as far as %d, which changes short prompts' answers too.",
                capacity.max_model_len,
                capacity.model_limit,
            )
        else:
            log.warning(
                "Context: max_model_len is %d, the most that fits the cache; the model allows %d. "
                "A larger --kv-cache-memory-bytes raises it.",
                capacity.max_model_len,
                capacity.model_limit,
            )
