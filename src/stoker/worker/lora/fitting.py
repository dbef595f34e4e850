"""Fits an adapter's tensors to the served model, from their names and shapes alone.

Every tensor must be accounted for. One that is left over would make the adapter answer differently
than it does in PEFT, so it refuses the whole adapter.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.lora import AdapterConfig
from stoker.contract.settings import Settings
from stoker.layers.embedding import HEAD_MODULE
from stoker.lora.peft_config import CLASSIFIERS
from stoker.weights.checkpoint import StoredTensor
from stoker.worker.lora.files import TensorReader
from stoker.worker.lora.names import ModuleNames
from stoker.worker.lora.peft_tensors import Factors, Scaling, WholeTensor, sort_tensors
from stoker.worker.model.adapter_slots import LoraWeights

# The parameters that may stack a layer's experts, in the order in which PEFT wraps them.
_STACKS = ("gate_up_proj", "up_proj", "down_proj", "weight")
_WRAPPED = re.compile(r"(\.base_layer)+$")  # PEFT nests a wrapper for each parameter of a module.


class FittedModule(NamedTuple):
    factors: Factors
    scale: float
    num_experts: int = 0  # if the factors are those of a stack
    is_swapped: bool = False  # whether a stack's A is over its outputs, and its B over its inputs

    def read(self, reader: TensorReader) -> LoraWeights:
        a, b = reader(self.factors.a), reader(self.factors.b)
        if self.num_experts:
            # PEFT's A is [experts * rank, inputs], and its B is [outputs, rank * experts].
            a = a.reshape(self.num_experts, -1, a.shape[-1])
            b = b.reshape(len(b), -1, self.num_experts).transpose(2, 0, 1)
            if self.is_swapped:
                a, b = b.transpose(0, 2, 1), a.transpose(0, 2, 1)
        magnitude = self.factors.magnitude
        return LoraWeights(a, b, self.scale, reader(magnitude) if magnitude else None)


class Fit:
    """Making one raises `StartupError` if the adapter does not fit."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        config: AdapterConfig,
        names: ModuleNames,
        settings: Settings,
    ) -> None:
        self.modules: dict[str, FittedModule] = {}  # by the name of the model's target
        self.left_out: list[str] = []  # modules that --lora-target-modules does not list
        self.in_tower: dict[str, Factors] = {}  # These are harmless only if they are untrained.
        # These two are of a pooling head's layers. The second is by module and "weight" or "bias".
        self.head_modules: dict[str, FittedModule] = {}
        self.head_tensors: dict[tuple[str, str], StoredTensor] = {}
        self.whole_tensors: list[WholeTensor] = []  # Each must be a copy of the model's own.
        self._config = config
        self._names = names
        self._settings = settings
        self._scaling = Scaling(config)
        by_module, whole_tensors = sort_tensors(tensors, config)
        wrappers: dict[str, list[Factors]] = {}  # the innermost first
        for module in sorted(by_module, key=lambda name: -name.count(".base_layer")):
            wrappers.setdefault(_WRAPPED.sub("", module), []).append(by_module[module])
        for module, nested in wrappers.items():
            self._fit(module, nested)
        for whole in whole_tensors:
            self._fit_whole(whole)
        if not self.modules and not self.changes_head:
            reason = " that --lora-target-modules lists" if self.left_out else ""
            raise StartupError(f"it adapts none of the model's modules{reason}")

    @property
    def changes_head(self) -> bool:
        return bool(self.head_modules or self.head_tensors)

    def _fit(self, module: str, nested: list[Factors]) -> None:
        names = self._names
        factors = nested[0]
        stacks = self._stacks_of(module)
        if stacks:
            self._fit_stacks(module, nested, stacks)
        elif len(nested) == 1 and len(factors.a.shape) == len(factors.b.shape) == 3:
            self._fit_experts_in_one_tensor(module, factors)
        elif len(nested) == 1 and (name := names.find(module)) and not names.targets[name].experts:
            # PEFT adapts a router that is no `nn.Linear` as a parameter.
            is_parameter = self._is_targeted(f"{module}.weight")
            self._add(name, f"{module}.weight" if is_parameter else module, factors)
        else:
            self._leave_unmatched(module, factors)

    def _fit_whole(self, whole: WholeTensor) -> None:
        shown = short_repr(f"{whole.module}.{whole.kind}", 200)
        layer = self._names.head_layers.get(self._names.find(whole.module) or "")
        if layer is None or (whole.kind == "bias" and not layer.has_bias):
            if not set(CLASSIFIERS).isdisjoint(whole.module.split(".")):
                raise StartupError(
                    f"it has a classifier (modules_to_save), but this model has no {shown} to "
                    "replace. Serve a base that has such a classifier, or merge the adapter"
                )
            self.whole_tensors.append(whole)
            return
        shape = layer.shape if whole.kind == "weight" else layer.shape[:1]
        if whole.tensor.shape != shape:
            raise StartupError(
                f"it holds {shown} of the shape {list(whole.tensor.shape)}, and this model's is "
                f"{list(shape)}. Its classifier must have as many labels as the model's"
            )
        self.head_tensors[layer.module, whole.kind] = whole.tensor

    def _leave_unmatched(self, module: str, factors: Factors) -> None:
        names = self._names
        if names.is_unused(module):
            return
        if names.is_in_tower(module):
            self.in_tower[module] = factors
        elif self._settings.lora_target_modules and names.exists(module):
            self.left_out.append(module)
        elif names.exists(module):
            raise StartupError(f"its module {short_repr(module, 200)} cannot take an adapter here")
        else:
            raise StartupError(
                f"its module {short_repr(module, 200)} is not in this model, so it may be for "
                "another base"
            )

    def _fit_experts_in_one_tensor(self, module: str, factors: Factors) -> None:
        """A is [experts, rank, inputs] and B [experts, outputs, rank], or 1 if experts share it."""
        parent, _, projection = module.rpartition(".")
        num_experts = max(factors.a.shape[0], factors.b.shape[0])
        targets = [self._names.find(f"{parent}.{e}.{projection}") for e in range(num_experts + 1)]
        if not targets[0]:
            self._leave_unmatched(module, factors)
            return
        counts = {factors.a.shape[0], factors.b.shape[0]}
        if targets.pop() or not all(targets) or not counts <= {1, num_experts}:
            raise StartupError(
                f"its module {short_repr(module, 200)} has another number of experts than this "
                "model, so it is for another base"
            )
        for expert, name in enumerate(filter(None, targets)):
            a, b = (each.slice(expert % each.shape[0]) for each in (factors.a, factors.b))
            self._add(name, module, factors._replace(a=a, b=b))

    def _stacks_of(self, module: str) -> dict[str, str]:
        """Returns the target of each parameter of the module that stacks experts."""
        found = {each: self._names.find(f"{module}.{each}") for each in _STACKS}
        return {
            each: name for each, name in found.items() if name and self._names.targets[name].experts
        }

    def _fit_stacks(self, module: str, nested: list[Factors], stacks: dict[str, str]) -> None:
        """The file does not say which parameter a wrapper adapts, nor which way round it is."""
        parameters = list(stacks)
        if len(nested) < len(stacks):
            listed = [each for each in stacks if self._is_targeted(f"{module}.{each}")]
            fitting = [each for each in stacks if self._orientations(stacks[each], nested[0])]
            parameters = (listed or fitting or parameters)[: len(nested)]
        if len(parameters) < len(nested):
            self._fit_some_stacks(module, nested, stacks)
            return
        pairs = list(zip(parameters, nested, strict=True))
        possible = {False, True}
        for parameter, factors in pairs:
            possible &= self._orientations(stacks[parameter], factors)
        if len(possible) > 1 and self._config.may_swap_experts:
            raise StartupError(
                f"its module {short_repr(module, 200)} was saved by a PEFT before 0.19, and the "
                "shapes do not show which way round its factors are. Save it with a later one"
            )
        for parameter, factors in pairs:
            self._add(stacks[parameter], f"{module}.{parameter}", factors, possible == {True})

    def _fit_some_stacks(self, module: str, nested: list[Factors], stacks: dict[str, str]) -> None:
        """--lora-target-modules may leave fewer stacks than the adapter has wrappers."""
        if not self._settings.lora_target_modules or len(nested) != 2:
            raise StartupError(
                f"its module {short_repr(module, 200)} adapts {len(nested)} parameters, and this "
                f"model's has {len(stacks)}"
            )
        self.left_out.append(module)
        self._fit_stacks(module, [nested[1] if "down_proj" in stacks else nested[0]], stacks)

    def _orientations(self, name: str, factors: Factors) -> set[bool]:
        """Returns the values of `is_swapped` that the factors' shapes allow."""
        target = self._names.targets[name]
        widths = factors.a.shape[-1], factors.b.shape[0]
        shapes = {False: (target.inputs, target.outputs), True: (target.outputs, target.inputs)}
        return {is_swapped for is_swapped, shape in shapes.items() if shape == widths}

    def _is_targeted(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{key}") for key in self._config.target_parameters)

    def _add(self, name: str, peft_name: str, factors: Factors, is_swapped: bool = False) -> None:
        target = self._names.targets[name]
        shown = short_repr(peft_name, 200)
        rank, scale = self._scaling.rank_and_scale(peft_name)
        inputs, outputs = target.inputs, target.outputs
        if is_swapped:
            inputs, outputs = outputs, inputs
        a_shape, b_shape = factors.a.shape, factors.b.shape
        if factors.is_embedding != target.is_embedding or (
            (a_shape[1:], b_shape[:-1]) != ((inputs,), (outputs,))
        ):
            raise StartupError(
                f"it is for another base. Its module {shown} has lora_A of the shape "
                f"{list(a_shape)} and lora_B of {list(b_shape)}, but this model's has "
                f"{target.inputs} inputs and {target.outputs} outputs"
            )
        if rank > target.max_rank:
            is_expert_limit = target.max_rank != self._settings.lora_rank
            flag = "--max-expert-lora-rank" if is_expert_limit else "--max-lora-rank"
            raise StartupError(
                f"its module {shown} has the rank {rank}, which is over the {target.max_rank} of "
                f"{flag} ({flag[2:].replace('-', '_')} in Python)"
            )
        if not a_shape[0] == b_shape[1] == rank * max(1, target.experts):
            experts = f" for each of {target.experts} experts" if target.experts else ""
            raise StartupError(
                f"its config gives {shown} the rank {rank}{experts}, but lora_A has the shape "
                f"{list(a_shape)} and lora_B {list(b_shape)}"
            )
        self._check_allowed(name, shown, factors)
        modules = self.head_modules if name in self._names.head_layers else self.modules
        modules[name] = FittedModule(factors, scale, target.experts, is_swapped)

    def _check_allowed(self, name: str, shown: str, factors: Factors) -> None:
        target = self._names.targets[name]
        if name in self.modules or name in self.head_modules:
            raise StartupError(f"it adapts {name} under two names, one of which is {shown}")
        if factors.magnitude and (not target.takes_dora or target.experts):
            raise StartupError(f"use_dora is not supported on its module {shown}")
        if factors.magnitude and factors.magnitude.shape != (target.outputs,):
            raise StartupError(
                f"the lora_magnitude_vector of {shown} has the shape "
                f"{list(factors.magnitude.shape)}, but the module has {target.outputs} outputs"
            )
        settings = self._settings
        is_allowed = settings.enable_lora_embedding_modules or settings.lora_target_modules
        if not is_allowed and (target.is_embedding or name == HEAD_MODULE):
            raise StartupError(f"its module {shown} needs --enable-lora-embedding-modules")

    def applied_tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        """Yields each tensor that changes an answer, with its module's name."""
        yield from ((name, tensor) for (name, _), tensor in self.head_tensors.items())
        for name, module in (self.modules | self.head_modules).items():
            a, b, magnitude, _ = module.factors
            yield from ((name, tensor) for tensor in (a, b, magnitude) if tensor)
