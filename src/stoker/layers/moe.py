"""A mixture of experts: MLPs behind a router, perhaps beside one that every token uses."""

import re
from typing import NamedTuple

from stoker.layers.adapters import AdapterSlots, ExpertNames, expert_adapters
from stoker.layers.expert_storage import (
    ExpertModules,
    ExpertSizes,
    ExpertStacks,
    ExpertStorage,
    InterleavedRows,
    InterleavedStacks,
    TransposedStacks,
)
from stoker.layers.linear import Linear, split_columns
from stoker.layers.mlp import USUAL_PROJECTIONS, Mlp, MlpNames
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import ChosenExpertsSpec, ConstantSpec, MatrixSpec, TensorSpec
from stoker.ops.interface import PLAIN_SIGMOID, SWIGLU, Array, Glu, Ops, SigmoidRouting
from stoker.ops.layouts import MatrixShape
from stoker.parallel.sharding import Sharding


class MoeShape(NamedTuple):
    hidden_size: int
    intermediate_size: int  # of one expert
    num_experts: int
    top_k: int


class Routing(NamedTuple):
    renormalise: bool  # the chosen experts' weights are scaled to a sum of one
    sigmoid: bool = False  # experts rank by sigmoid plus a stored bias, and not by a softmax
    scale: float = 1.0  # on the routed experts' sum
    # The rest apply only with `sigmoid`, and `SigmoidRouting` says what they mean.
    num_groups: int = PLAIN_SIGMOID.num_groups
    top_groups: int = PLAIN_SIGMOID.top_groups
    eps: float = PLAIN_SIGMOID.eps
    soft_cap: float = PLAIN_SIGMOID.soft_cap


class MoeNames(NamedTuple):
    """The names that tensors may have below the layer's own. The first that is stored counts."""

    routers: tuple[str, ...] = ("gate",)
    # Each pair names all experts' gate and up rows, and all their down rows. If no pair is stored,
    # each expert has modules of its own, whose names are `projections`.
    stacks: tuple[tuple[str, str], ...] = (("experts.gate_up_proj", "experts.down_proj"),)
    projections: MlpNames = USUAL_PROJECTIONS
    interleaved: bool = False  # in a stack, gate outputs alternate with up ones
    # The bias by which sigmoid routing ranks experts. Without a name, there is none.
    score_biases: tuple[str, ...] = ("gate.e_score_correction_bias",)
    expert_scales: str = ""  # a vector that multiplies the chosen experts' weights, if there is one


USUAL_NAMES = MoeNames()


class Moe:
    """A rank has a share of each expert's channels or, under expert parallelism, whole experts."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: MoeShape,
        routing: Routing,
        *,
        names: MoeNames = USUAL_NAMES,
        glu: Glu = SWIGLU,  # with RELU2, the experts have no gate
        bias: bool = False,  # the router and the experts' projections have biases
        router_inputs: int = 0,  # the width of `router_input`, if that is not `shape.hidden_size`
        shared_expert: Mlp | None = None,
        shared_expert_gate: str = "",  # a module whose one output gates the shared expert
    ) -> None:
        self._shape = shape
        self._routing = routing
        self._glu = glu
        self._group = builder.sharding.tensor
        self._gates_shared_expert = bool(shared_expert_gate)
        self.shared_expert = shared_expert

        routers = [f"{name}.{each}" for each in names.routers]
        router = next(filter(builder.checkpoint.holds, routers), routers[-1])
        modules = {router: shape.num_experts}
        if shared_expert_gate:
            modules[shared_expert_gate] = 1
        inputs = router_inputs or shape.hidden_size
        self.router = Linear(
            builder, modules, inputs, bias=bias, min_precision="stored", scratch="router"
        )
        self.score_bias = None
        if routing.sigmoid:
            self.score_bias = _declare_score_bias(builder, name, names, shape.num_experts)
        self.expert_scales = None
        if names.expert_scales:
            scales = f"{name}.{names.expert_scales}"
            self.expert_scales = builder.tensor({scales: (shape.num_experts,)})

        every_expert = self._own_experts = range(shape.num_experts)
        sizes = ExpertSizes(
            hidden_size=shape.hidden_size,
            intermediate_size=shape.intermediate_size,
            num_experts=shape.num_experts,
            is_gated=glu.is_gated,
            channels=range(shape.intermediate_size),
        )
        self._channel_group = 1  # A rank's channels begin at a multiple of this.
        # Inputs that are sorted by quantisation group cannot be shared out.
        if builder.sharding.whole_experts or builder.checkpoint.has_reordered_inputs:
            self._own_experts = builder.sharding.about_share(shape.num_experts, "experts")
        else:
            down = _find_experts(builder, name, names, sizes).down_piece().of_expert(0)
            self._channel_group = builder.checkpoint.fp4_group(down) or 1
            own = _own_channels(builder.sharding, shape.intermediate_size, self._channel_group)
            sizes = sizes._replace(channels=own)
        storage = _find_experts(builder, name, names, sizes)
        self.gate_up, self.down = self._declare_experts(builder, name, storage, self._own_experts)
        if self._own_experts != every_expert:
            with builder.held_here(False):
                self._declare_experts(builder, name, storage, every_expert)
        self._gate_up_adapters, self._down_adapters = self._declare_adapters(
            builder, name, names, storage
        )
        self.gate_up_bias: Handle[TensorSpec] | None = None
        self.down_bias: Handle[TensorSpec] | None = None
        if bias:
            self.gate_up_bias, self.down_bias = self._declare_biases(builder, storage)

        self._chosen = builder.scratch("chosen experts", shape.top_k, "int32")
        kept = ChosenExpertsSpec(name=name, top_k=shape.top_k, num_experts=shape.num_experts)
        self._kept_choices = builder.register(Handle(kept))  # If filled, it replaces `_chosen`.
        self._weights = builder.scratch("expert weights", shape.top_k)
        workspace_width = shape.top_k * (len(sizes.channels) + shape.hidden_size)
        self._workspace = builder.scratch("experts", workspace_width)

    def __call__(
        self,
        ops: Ops,
        x: Array,
        *,
        add_to: Array,
        scale: float = 1.0,
        router_input: Array | None = None,  # what the router reads, if that is not `x`
    ) -> None:
        router_input = x if router_input is None else router_input
        if shared := self.shared_expert:
            # A router has too few outputs to keep many threads busy by itself.
            router, gate_up = self.router.projection(router_input), shared.gate_up.projection(x)
            ops.linear_pair(router, gate_up)
            routed = router.out
        else:
            routed = self.router(ops, router_input)
        logits, shared_gate = split_columns(routed, self._shape.num_experts)
        chosen, weights = self._route(ops, logits)
        with self._group.summing(ops, add_to):
            ops.moe(
                add_to,
                x,
                experts=chosen,
                weights=weights,
                gate_up=self.gate_up.value,
                down=self.down.value,
                workspace=self._workspace.rows(len(x)),
                scale=scale * self._routing.scale,
                first=self._own_experts.start,
                glu=self._glu,
                gate_up_bias=self.gate_up_bias.value if self.gate_up_bias else None,
                down_bias=self.down_bias.value if self.down_bias else None,
                gate_up_adapters=self._gate_up_adapters.for_rows(len(x)),
                down_adapters=self._down_adapters.for_rows(len(x)),
            )
            if shared:
                gate = shared_gate if self._gates_shared_expert else None
                shared.finish(ops, gate_up.out, add_to=add_to, scale=scale, output_gate=gate)

    def _route(self, ops: Ops, logits: Array) -> tuple[Array, Array]:
        """Returns each row's chosen experts, and their weights."""
        routing = self._routing
        kept = self._kept_choices.value
        chosen = self._chosen.rows(len(logits)) if kept is None else kept[: len(logits)]
        weights = self._weights.rows(len(logits))
        ops.route(
            chosen,
            weights,
            logits,
            renormalise=routing.renormalise,
            bias=self.score_bias.value if self.score_bias else None,
            scales=self.expert_scales.value if self.expert_scales else None,
            options=SigmoidRouting(
                num_groups=routing.num_groups,
                top_groups=routing.top_groups,
                eps=routing.eps,
                soft_cap=routing.soft_cap,
            ),
        )
        return chosen, weights

    def _declare_experts(
        self, builder: ManifestBuilder, name: str, storage: ExpertStorage, experts: range
    ) -> tuple[Handle[MatrixSpec], Handle[MatrixSpec]]:
        hidden_size = self._shape.hidden_size
        channels = len(storage.channels)
        active_share = self._shape.top_k / self._shape.num_experts
        gate_up = MatrixSpec(
            name=f"{name}.experts.gate_up_proj",
            shape=MatrixShape(channels, hidden_size, len(experts), gated=storage.is_gated),
            pieces=storage.first_pieces(),
            experts=experts,
            role="expert",
            active_share=active_share,
        )
        down = MatrixSpec(
            name=f"{name}.experts.down_proj",
            shape=MatrixShape(hidden_size, channels, len(experts)),
            pieces=(storage.down_piece(),),
            experts=experts,
            min_precision=builder.down_precision,
            role="expert",
            active_share=active_share,
        )
        return builder.matrix(gate_up), builder.matrix(down, cut_at=self._channel_group)

    def _declare_adapters(
        self, builder: ManifestBuilder, name: str, names: MoeNames, storage: ExpertStorage
    ) -> tuple[AdapterSlots, AdapterSlots]:
        def called(projection: str, stacks: tuple[str, ...]) -> ExpertNames:
            return ExpertNames(
                modules=[f"{name}.experts.{{expert}}.{projection}"],
                stacks=[f"{name}.{stack.removesuffix('.weight')}" for stack in stacks],
            )

        hidden_size, intermediate_size, num_experts, _ = self._shape
        first_stacks, down_stacks = zip(*names.stacks, strict=True)
        own = names.projections
        first_modules = [own.gate, own.up] if storage.is_gated else [own.up]
        gate_up = expert_adapters(
            builder,
            self.gate_up.spec,
            [called(module, first_stacks) for module in first_modules],
            stack_shape=(num_experts, storage.first_outputs, hidden_size),
            stack_rows=storage.interleaved_halves if names.interleaved else storage.halves,
            own_rows=storage.channels,
            own_inputs=range(hidden_size),
        )
        down = expert_adapters(
            builder,
            self.down.spec,
            [called(own.down, down_stacks)],
            stack_shape=(num_experts, hidden_size, intermediate_size),
            stack_rows=[range(hidden_size)],
            own_rows=range(hidden_size),
            own_inputs=storage.channels,
        )
        return gate_up, down

    def _declare_biases(
        self, builder: ManifestBuilder, storage: ExpertStorage
    ) -> tuple[Handle[TensorSpec], Handle[TensorSpec]]:
        first = storage.first_biases(self._own_experts)
        down = storage.down_biases(self._own_experts)
        # Ranks that share an expert sum their results, so only the first of them adds its bias.
        is_added_here = storage.channels.start == 0
        return (
            builder.tensor(first.shapes, rows=first.runs, flat=True),
            builder.tensor(
                down.shapes,
                rows=down.runs,
                flat=True,
                transform="none" if is_added_here else "zero",
            ),
        )


class LatentMoe:
    """Experts that work on a narrower projection of their input, which is then projected back.

    The router and the shared expert read the input itself. Every rank has both projections whole,
    and projects its own partial sum back, so the layer still takes one all-reduce.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: MoeShape,
        routing: Routing,
        *,
        latent_size: int,
        names: MoeNames = USUAL_NAMES,
        glu: Glu = SWIGLU,
        bias: bool = False,  # the two projections have biases
        shared_expert: Mlp | None = None,
    ) -> None:
        hidden_size = shape.hidden_size
        self._group = builder.sharding.tensor
        self.shared_expert = shared_expert
        narrow = {f"{name}.fc1_latent_proj": latent_size}
        self.narrow = Linear(builder, narrow, hidden_size, bias=bias, scratch="latent input")
        self.experts = Moe(
            builder,
            name,
            shape._replace(hidden_size=latent_size),
            routing,
            names=names,
            glu=glu,
            router_inputs=hidden_size,
        )
        widen = f"{name}.fc2_latent_proj"
        adds_bias = bias and self._group.rank == 0
        self.widen = Linear(builder, {widen: hidden_size}, latent_size, bias=adds_bias)
        if bias and not adds_bias:
            builder.skip(re.escape(f"{widen}.bias"))
        self._latent_sum = builder.scratch("latent sum", latent_size)

    def __call__(self, ops: Ops, x: Array, *, add_to: Array, scale: float = 1.0) -> None:
        latent_sum = self._latent_sum.rows(len(x))
        ops.clear(latent_sum)
        with self._group.summing(ops, add_to):
            self.experts(ops, self.narrow(ops, x), add_to=latent_sum, router_input=x)
            self.widen(ops, latent_sum, out=add_to, scale=scale, accumulate=True)
            if self.shared_expert:
                self.shared_expert(ops, x, add_to=add_to, scale=scale)


def _declare_score_bias(
    builder: ManifestBuilder, name: str, names: MoeNames, num_experts: int
) -> Handle[TensorSpec] | Handle[ConstantSpec]:
    biases = [f"{name}.{each}" for each in names.score_biases]
    if not biases:
        return builder.constant("no score bias", [0.0] * num_experts)
    stored = next((each for each in biases if each in builder.checkpoint), biases[-1])
    return builder.tensor({stored: (num_experts,)})


def _own_channels(sharding: Sharding, count: int, group: int) -> range:
    """Returns this rank's channels of each expert, in whole groups of 4-bit floats.

    Those models' groups seldom divide evenly: gpt-oss has 90, and is served on 4 or 8 ranks. So
    some ranks take one more group than the others.
    """
    if group == 1:
        return sharding.share(count, "channels per expert")
    groups = sharding.about_share(-(-count // group), f"groups of {group} channels per expert")
    return range(count)[groups.start * group : groups.stop * group]


def _find_experts(
    builder: ManifestBuilder, name: str, names: MoeNames, sizes: ExpertSizes
) -> ExpertStorage:
    for first, down in names.stacks:
        if builder.checkpoint.is_microscaled_stack(f"{name}.{first}"):
            storage = InterleavedRows if names.interleaved else ExpertStacks
            return storage(sizes, f"{name}.{first}", f"{name}.{down}")
        if f"{name}.{first}" in builder.checkpoint:
            return _stacks(builder, names, sizes, f"{name}.{first}", f"{name}.{down}")
    return ExpertModules(sizes, f"{name}.experts", names.projections)


def _stacks(
    builder: ManifestBuilder, names: MoeNames, sizes: ExpertSizes, first: str, down: str
) -> ExpertStacks:
    """Only their shapes show whether stacks are transposed. At least one of them is not square."""
    if names.interleaved:
        return InterleavedStacks(sizes, first, down)
    hidden_size = sizes.hidden_size
    inner = sizes.intermediate_size
    shapes = builder.checkpoint.shape(first)[1:], builder.checkpoint.shape(down)[1:]
    if sizes.is_gated and shapes == ((hidden_size, 2 * inner), (inner, hidden_size)):
        return TransposedStacks(sizes, first, down)
    return ExpertStacks(sizes, first, down)
