"""A weight store that maps its matrices from the weight cache, or else packs and saves them."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.contract.errors import StartupError, explained, size_text
from stoker.contract.messages import WeightCacheNews
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Dtype
from stoker.manifest.handles import Handles
from stoker.manifest.manifest import Manifest
from stoker.manifest.records import MatrixSpec, MatrixStorage
from stoker.ops.backend import Backend
from stoker.ops.builds import load_kernels
from stoker.ops.interface import Matrix
from stoker.ops.native import NativeOps
from stoker.ops.packing import PackedPart, Packer, estimate_packed_bytes
from stoker.weights.cache import keys
from stoker.weights.cache.digests import CheckpointDigest, OnProgress
from stoker.weights.cache.entry import EntryWriter, MappedEntry
from stoker.weights.cache.folder import WEIGHTS_FILE, CacheFolder, Summary
from stoker.weights.source import TensorSource
from stoker.weights.store import OnLoaded, WeightStore

WRITER_NICENESS = 10  # Steps get about nine tenths of a core that the writer also wants.
MOST_UNWRITTEN_BYTES = 32 << 20  # of packed weights, when they go straight to the disk


class CacheContext(NamedTuple):
    """What the cached stores of one rank share."""

    folder: CacheFolder
    rank_text: str  # such as "rank 1 of 2", or empty for a rank that is alone
    threads: int  # for hashing that the start has to wait for
    free_memory: Callable[[], int]  # this rank's share, in bytes
    pulse: Callable[[], object]
    tell: Callable[[WeightCacheNews], object]  # Any thread may call it.


class _CancelledError(Exception):
    pass


class CachedStore(WeightStore):
    """It serves the `native` backend. Each manifest that it loads has an entry of its own.

    Once a weight update has replaced `source`, the cache is neither read nor written.
    """

    def __init__(
        self,
        context: CacheContext,
        files: ModelFiles,
        source: TensorSource,
        dtype: Dtype,
        round_to: str | None = None,
    ) -> None:
        super().__init__(source, dtype, round_to)
        self._context = context
        self._folder = context.folder
        self._model_name = files.name
        self._cached_source = source
        self._checkpoint = CheckpointDigest(keys.weight_files(files), self._folder.digests)
        self._source_key = keys.source_key(files, load_kernels(), dtype, round_to)
        self._writers: list[threading.Thread] = []
        self._is_cancelled = threading.Event()

        self._summaries = self._find_summaries()
        self._storages: dict[str, MatrixStorage] = {}
        for summary in self._summaries.values():
            self._storages |= summary.storages
            source.comparisons |= summary.comparisons

    def measure(self, matrix: MatrixSpec) -> MatrixStorage:
        if self._storages and self._uses_cache:
            return self._storages.get(keys.matrix_key(matrix)) or super().measure(matrix)
        return super().measure(matrix)

    def check(self, manifest: Manifest) -> None:
        """An entry shows that the same checkpoint has passed the same check."""
        if not self.is_cached(manifest):
            super().check(manifest)

    def is_cached(self, manifest: Manifest) -> bool:
        return self._uses_cache and self._find_entry(manifest) is not None

    def load(self, ops: Backend, manifest: Manifest, handles: Handles, on_loaded: OnLoaded) -> None:
        specs = manifest.local(MatrixSpec)
        if not (self._uses_cache and specs):
            super().load(ops, manifest, handles, on_loaded)
            return
        assert isinstance(ops, NativeOps)
        entry = self._map(manifest)
        if entry is None:
            self.check_ignored_biases(manifest)
        if entry is None and self.must_map:
            entry = self._write_at_once(ops, manifest)
        numbers = {spec: number for number, spec in enumerate(specs)}
        packed: list[list[PackedPart]] = []

        def make_matrix(spec: MatrixSpec) -> Matrix:
            if entry:
                is_paged = self.pages_experts and spec.role == "expert"
                parts = entry.parts(numbers[spec], self._context.pulse, preload=not is_paged)
                # A file's pages lie in whichever NUMA node happened to read or write them.
                if parts and ops.page_cache and not self.must_map:
                    parts = ops.packer.localise(spec.shape, parts)
                    ops.page_cache.may_drop_start(entry.path, entry.unmap(numbers[spec]))
            else:
                parts = list(ops.packer.pack(spec.shape, self.parts(spec)))
                packed.append(parts)
            return ops.packer.assemble(spec.shape, parts)

        self.fill(ops, manifest, handles, on_loaded, make_matrix)
        if entry is None:
            self._write_in_background(ops, manifest, packed)

    def unload(self) -> None:
        """A writer holds on to the weights' memory, so it has to give up."""
        self._is_cancelled.set()
        while self._writers:
            self._writers.pop().join()
        self._is_cancelled.clear()

    # Reading

    @property
    def _uses_cache(self) -> bool:
        return self.source is self._cached_source

    def _find_summaries(self) -> dict[Path, Summary]:
        """Returns those of this checkpoint. It is hashed only if some have the same samples."""
        summaries = {}
        with contextlib.suppress(OSError):  # The writer meets the same error, and reports it.
            for entry in self._folder.entries(self._source_key):
                summary = entry.summary() if entry.is_finished else None
                if summary and summary.checkpoint_digest == self._checkpoint_digest():
                    summaries[entry.path] = summary
        return summaries

    def _checkpoint_digest(self) -> bytes:
        return self._checkpoint.get(self._context.threads, self._context.pulse)

    def _entry_path(self, manifest: Manifest, checkpoint_digest: bytes) -> Path:
        name = f"{self._source_key}-{keys.manifest_key(manifest, checkpoint_digest)}"
        return self._folder.path / name

    def _find_entry(self, manifest: Manifest) -> Path | None:
        if not self._summaries:
            return None
        path = self._entry_path(manifest, self._checkpoint_digest())
        return path if path in self._summaries else None

    def _map(self, manifest: Manifest) -> MappedEntry | None:
        self._summaries = self._find_summaries()  # There may be more by now.
        if not (path := self._find_entry(manifest)):
            return None
        context = self._context
        summary = self._summaries[path]
        entry = MappedEntry.open(path, summary, self._folder, context.threads, context.pulse)
        if entry is None:
            context.tell(WeightCacheNews(f"{path} is damaged, and is rebuilt", is_warning=True))
        else:
            context.tell(WeightCacheNews(f"mapped {size_text(entry.size)} from {path}"))
        return entry

    # Writing

    def _describe_entry(self, ops: NativeOps, manifest: Manifest) -> dict[str, Any]:
        """Returns the fields of the entry's `Summary` that do not depend on a file's bytes."""
        words = self.describe(manifest), ops.instruction_set, self._context.rank_text
        return {
            "model": self._model_name,
            "description": ", ".join(filter(None, words)),
            "release": keys.release(),
            "storages": {
                keys.matrix_key(matrix): matrix.storage
                for matrix in manifest.everywhere(MatrixSpec)
            },
            "comparisons": dict(self.source.comparisons),
        }

    def _write_in_background(
        self, ops: NativeOps, manifest: Manifest, packed: list[list[PackedPart]]
    ) -> None:
        fields = self._describe_entry(ops, manifest)
        nbytes = sum(len(part.memory) for parts in packed for part in parts)

        def stop_if_cancelled() -> None:
            if self._is_cancelled.is_set():
                raise _CancelledError

        def write() -> None:
            with contextlib.suppress(OSError):  # On Linux, each thread has a priority of its own.
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), WRITER_NICENESS)
            try:
                text = self._write(manifest, fields, packed, nbytes, 1, stop_if_cancelled)
                news = WeightCacheNews(text)
                if page_cache := ops.page_cache:  # Both files have now passed through it.
                    entry_path = self._entry_path(manifest, self._checkpoint_digest())
                    page_cache.may_drop(entry_path, [WEIGHTS_FILE])
                    page_cache.files_were_used()
            except _CancelledError:
                news = WeightCacheNews("nothing was written, since the weights were dropped first")
            except Exception as error:  # Whatever it is, the front must hear of the write's end.
                news = WeightCacheNews(
                    f"cannot write to {self._folder.path}, so the next start packs the weights "
                    f"again: {explained(error) or type(error).__name__}",
                    is_warning=True,
                )
            news.writers = -1
            with contextlib.suppress(OSError):  # The front may have gone.
                self._context.tell(news)

        text = f"writing {size_text(nbytes)} in the background"
        self._context.tell(WeightCacheNews(text, writers=1))
        self._writers.append(threading.Thread(target=write, name="stoker-weights", daemon=True))
        self._writers[-1].start()

    def _write_at_once(self, ops: NativeOps, manifest: Manifest) -> MappedEntry:
        """Packs straight to the disk, for weights that the memory could not hold."""
        context = self._context
        specs = manifest.local(MatrixSpec)
        nbytes = sum(estimate_packed_bytes(*spec.storage[:2]) for spec in specs)
        context.tell(WeightCacheNews(f"packing about {size_text(nbytes)} before the start"))
        fields = self._describe_entry(ops, manifest)
        packed = (self._pack_and_free(ops.packer, spec) for spec in specs)
        try:
            text = self._write(manifest, fields, packed, nbytes, context.threads, context.pulse)
            context.tell(WeightCacheNews(text))
            if entry := self._map(manifest):
                return entry
            reason = "what was written cannot be read"
        except OSError as error:
            reason = explained(error)
        finally:
            ops.packer.release_arena()
        raise StartupError(
            f"the weights do not fit in memory, and cannot be mapped from {self._folder.path}: "
            f"{reason}; --weight-cache-dir names another folder"
        )

    def _pack_and_free(self, packer: Packer, spec: MatrixSpec) -> Iterator[PackedPart]:
        for part in packer.pack(spec.shape, self.parts(spec)):
            yield part
            if packer.arena_bytes > MOST_UNWRITTEN_BYTES:
                packer.release_arena()

    def _write(
        self,
        manifest: Manifest,
        fields: dict[str, Any],
        packed: Iterable[Iterable[PackedPart]],
        nbytes: int,
        threads: int,
        on_progress: OnProgress,
    ) -> str:
        """Writes the manifest's entry, unless another process does. Returns words for the log."""
        began = time.monotonic()
        # This comes first, so that the checkpoint is not hashed in vain.
        self._folder.check_room(nbytes, self._context.free_memory())
        digest = self._checkpoint.get(threads, on_progress)
        path = self._entry_path(manifest, digest)
        writer = EntryWriter.claim(path, nbytes, self._folder, on_progress)
        if writer is None:
            return f"another process has written {path}"
        with writer:
            removed = self._folder.make_room()
            for parts in packed:
                writer.add_matrix(parts)
            self._checkpoint.check_unchanged()
            writer.finish(checkpoint_digest=digest, **fields)
        text = f"wrote {size_text(writer.size)} to {path} in {time.monotonic() - began:.1f} s"
        if freed := sum(entry.size for entry in removed):
            text += f", and removed {size_text(freed)} of older entries"
        return text
