"""The manifest: all of one rank's records, and the sizes that follow from them."""

from typing import TypeVar

import msgspec

from stoker.contract.settings import PAGE_TOKENS
from stoker.manifest.records import (
    FULL_ATTENTION,
    AdapterSpec,
    AdapterTarget,
    CacheSpec,
    MatrixSpec,
    ModuleSpec,
    Record,
    ScratchSpec,
    StateSpec,
    UncutSpec,
    WeightSpec,
    WorkspaceSpec,
)
from stoker.ops.layouts import padded

R = TypeVar("R", bound=Record)

_ITEM_BYTES = {"float32": 4, "float64": 8, "int32": 4, "uint8": 1}


class Manifest(msgspec.Struct, frozen=True):
    records: tuple[Record, ...] = ()  # what this rank holds
    # What only other ranks hold. With these, every rank checks the whole checkpoint.
    remote_records: tuple[Record, ...] = ()
    skipped_tensors: tuple[str, ...] = ()  # patterns of stored names that are unread on purpose

    def __add__(self, other: "Manifest") -> "Manifest":
        """Returns the needs of two models together, which number their pages and slots alike."""
        return Manifest(
            self.records + other.records,
            self.remote_records + other.remote_records,
            self.skipped_tensors + other.skipped_tensors,
        )

    def local(self, kind: type[R]) -> list[R]:
        """Returns this rank's records of one kind."""
        return [record for record in self.records if isinstance(record, kind)]

    def everywhere(self, kind: type[R]) -> list[R]:
        """Returns the records of one kind, whichever rank holds them."""
        return [each for each in self.records + self.remote_records if isinstance(each, kind)]

    @property
    def weights(self) -> list[WeightSpec]:
        return [record for record in self.records if isinstance(record, WeightSpec)]

    @property
    def cache_groups(self) -> list[str]:
        """The groups' names, in the same order on every rank. The first keeps every token."""
        names = {cache.window: cache.group for cache in self.everywhere(CacheSpec)}
        return [names.get(window, FULL_ATTENTION) for window in self.cache_windows]

    @property
    def cache_windows(self) -> list[int]:
        """The window of each cache group, in tokens. The first group's is 0."""
        return sorted({0, *(cache.window for cache in self.everywhere(CacheSpec))})

    @property
    def has_latent_cache(self) -> bool:
        return any(cache.kind == "latent" for cache in self.everywhere(CacheSpec))

    @property
    def has_vision_tower(self) -> bool:
        return any(matrix.role == "vision" for matrix in self.local(MatrixSpec))

    @property
    def uncut_tokens(self) -> int:
        """The most tokens that have to share a step, or 0 if a chunk may end anywhere."""
        return max((each.max_tokens for each in self.local(UncutSpec)), default=0)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in (*self.weights, *self.local(ModuleSpec)))

    @property
    def adapter_targets(self) -> dict[str, AdapterTarget]:
        """The modules that a LoRA adapter may name, whichever rank holds them."""
        return {
            share.module.replace("{expert}", str(expert)): share.target
            for spec in self.everywhere(AdapterSpec)
            for module in spec.modules
            for share in module.shares
            for expert in range(spec.num_experts if "{expert}" in share.module else 1)
        }

    @property
    def adapter_bytes(self) -> int:
        return sum(spec.shape.nbytes for spec in self.local(AdapterSpec))

    @property
    def workspace_bytes(self) -> int:
        """This includes the adapter slots, which also stay the same size for any step."""
        return self.adapter_bytes + sum(each.nbytes for each in self.local(WorkspaceSpec))

    @property
    def scratch_bytes_per_token(self) -> int:
        return sum(each.width * _ITEM_BYTES[each.dtype] for each in self.local(ScratchSpec))

    @property
    def page_bytes(self) -> int:
        """The size of one page of the first cache group, which keeps every token."""
        return self.page_bytes_of(FULL_ATTENTION)

    def page_bytes_of(self, group: str) -> int:
        caches = (cache for cache in self.local(CacheSpec) if cache.group == group)
        return PAGE_TOKENS * sum(cache.bytes_per_token for cache in caches)

    @property
    def state_floats(self) -> int:
        """The size of one sequence's recurrent state. Each layer's share starts aligned."""
        return sum(padded(state.num_floats) for state in self.local(StateSpec))

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_floats

    @property
    def snapshot_pages(self) -> int:
        """How many pages of the first cache group hold a copy of one sequence's state."""
        return -(-self.state_bytes // self.page_bytes)
