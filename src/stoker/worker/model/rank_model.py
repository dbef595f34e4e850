"""One rank's part of a network. It is declared first, which reads no weight, and loaded later."""

from collections.abc import Callable, Mapping
from typing import Any

from stoker.contract.errors import StartupError
from stoker.contract.settings import PAGE_TOKENS
from stoker.manifest.adapters import AdapterLimits
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import AdapterSpec, CacheSpec, ScratchSpec, StateSpec
from stoker.models.config import ModelConfig
from stoker.models.model import Head, Model, Network
from stoker.models.vision.tower import Tower
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.ops.layouts import padded
from stoker.parallel.sharding import Sharding
from stoker.weights.store import WeightStore

OnLoaded = Callable[[Handle[Any]], object]  # hears of each weight once it is in memory
PageCounts = Mapping[str, int]  # by the name of a cache group

_ANY_TOWER = r"(model\.)?(visual|vision_\w+|embed_vision|multi_modal_projector|connector)\..*"


class RankModel:
    def __init__(
        self,
        config: ModelConfig,
        builder: ManifestBuilder,
        store: WeightStore,
        *,
        network: Network,
        head: Head,
        tower: Tower | None = None,
    ) -> None:
        """`builder` must hold all that the three parts have declared."""
        self.config = config
        self.store = store
        self.network = network
        self.head = head
        self.tower = tower  # only rank 0 has one
        self.sharding = builder.sharding
        self.manifest = builder.finish()
        self.handles = builder.handles
        self.adapters = builder.adapters
        self.states: Array = None  # [state slots, the manifest's state_floats]
        self.cache_pages: dict[CacheSpec, Array] = {}  # each cache's memory, as [pages, bytes]

    @property
    def snapshot_buffers(self) -> list[Array]:
        """The memory of the first cache group, whose free pages also hold snapshots."""
        return [pages for cache, pages in self.cache_pages.items() if not cache.window]

    def check(self) -> None:
        """Checks that the ranks can divide the model, and that the checkpoint matches it."""
        self.sharding.check()
        self.store.check(self.manifest)

    def load(
        self,
        ops: Backend,
        *,
        num_rows: int,
        num_pages: PageCounts,
        num_slots: int,
        on_loaded: OnLoaded,
    ) -> None:
        """Fills every handle of the manifest. `num_rows` is the most tokens in a step."""
        for scratch in self.manifest.local(ScratchSpec):
            self.handles[scratch].value = ops.buffer((num_rows, scratch.width), scratch.dtype)
        for adapters in self.manifest.local(AdapterSpec):
            self.handles[adapters].value = ops.adapter_weights(adapters.shape)
        self.allocate_caches(ops, num_pages)
        self.states = ops.buffer((num_slots, self.manifest.state_floats))
        first = 0
        for state in self.manifest.local(StateSpec):
            self.handles[state].value = self.states[:, first : first + state.num_floats]
            first += padded(state.num_floats)
        self.load_weights(ops, on_loaded)

    def load_weights(self, ops: Backend, on_loaded: OnLoaded) -> None:
        self.store.load(ops, self.manifest, self.handles, on_loaded)

    def drop_weights(self) -> None:
        for spec in self.manifest.weights:
            self.handles[spec].value = None
        self.store.unload()

    def allocate_caches(self, ops: Backend, num_pages: PageCounts) -> None:
        """Replaces any earlier caches, so steps have to be captured afterwards."""
        self.cache_pages = {}
        for cache in self.manifest.local(CacheSpec):
            shape = num_pages[cache.group], PAGE_TOKENS * cache.bytes_per_token
            pages = ops.buffer(shape, "uint8")
            handle = self.handles[cache]
            if cache.kind == "kv":
                handle.value = ops.kv_cache(
                    pages,
                    cache.num_heads,
                    cache.width,
                    cache.fp8,
                    cache.value_width,
                    cache.may_round,
                )
            elif cache.kind in ("latent", "pooled"):
                handle.value = ops.row_cache(pages, cache.width, cache.tokens_per_row, cache.fp8)
            self.cache_pages[cache] = pages


def declare_model(
    config: ModelConfig,
    store: WeightStore,
    sharding: Sharding | None = None,
    *,
    fp8_cache: bool = False,
    with_tower: bool = True,
    adapters: AdapterLimits | None = None,
) -> RankModel:
    builder = ManifestBuilder(store.source, store, sharding, fp8_cache=fp8_cache, adapters=adapters)
    model: Network
    head: Head
    if config.pooling:
        from stoker.models.pooling.build import build_pooling_model

        model, head = build_pooling_model(builder, config, config.pooling)
    else:
        model = config.build(builder)
        head = model.build_lm_head(builder)
    tower = None
    if config.vision and with_tower:
        is_first_rank = builder.sharding.rank == 0
        with builder.held_here(is_first_rank):
            declared = config.vision.build(builder, config.hidden_size)
        tower = declared if is_first_rank else None
        if config.images_see_ahead:
            builder.uncut("image", config.vision.max_tokens)
    elif config.vision_class:
        builder.skip(config.vision_class.tensor_pattern)
    elif config.is_from_gguf:  # An adapter for the original may still name its tower's modules.
        builder.skip(_ANY_TOWER)
    return RankModel(config, builder, store, network=model, head=head, tower=tower)


def declare_mtp(target: RankModel, sharding: Sharding, *, fp8_cache: bool = False) -> RankModel:
    """Declares the target's own MTP layer, which shares the target's head."""
    assert isinstance(target.network, Model)
    store = target.store
    builder = ManifestBuilder(store.source, store, sharding, fp8_cache=fp8_cache)
    mtp = target.config.build_mtp(builder, target.network)
    if mtp is None:
        raise StartupError(
            'this checkpoint has no multi-token prediction layer; the method "ngram" needs none'
        )
    return RankModel(target.config, builder, store, network=mtp, head=target.head)
