"""Writes random adapters straight into a worker's slots, and merges them into twin checkpoints."""

import shutil
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from stoker import SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.manifest.adapters import ADAPTER_SLOTS
from stoker.worker.model.adapter_slots import LoraWeights, write_slot
from stoker.worker.model.checkpoint import Checkpoint
from stoker.worker.step.hooks import StepHook

WITH_SLOTS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32}
WITH_SLOTS |= {"enable_prefix_caching": False}  # The cache knows nothing of these adapters.
RANKS = [3, 17, 8, 1, 32]


def random_adapter(model, base, *, seed, dora=False, skipped_share=0.0):
    """Adapts the modules that `base`, from `base_weights`, has. Their ranks and scales differ."""
    adapter = {}
    for module, weight in base.items():
        target = model.manifest.adapter_targets[module]
        random = np.random.default_rng([seed, zlib.crc32(module.encode())])
        if random.random() < skipped_share:
            continue
        rank = random.choice(RANKS)
        experts = (target.experts,) if target.experts else ()
        a = random.standard_normal((*experts, rank, target.inputs), np.float32)
        b = random.standard_normal((*experts, target.outputs, rank), np.float32)
        scale = random.uniform(0.2, 0.4) * weight.std() / rank**0.5
        magnitude = None
        if dora and target.takes_dora:
            norms = np.linalg.norm(weight, axis=-1)
            magnitude = norms * random.uniform(0.8, 1.2, norms.shape).astype(np.float32)
        adapter[module] = LoraWeights(a, b, float(scale), magnitude)
    return adapter


def base_weights(model, folder):
    """Returns each adaptable module's [outputs, inputs], from an unquantised checkpoint."""
    tensors = _tensors(model, folder)
    targets = model.manifest.adapter_targets
    base = {}
    for module in targets:
        name = _name_in(tensors, module)
        if name in tensors:
            weight = tensors[name].float().numpy()
            base[module] = weight.swapaxes(-1, -2) if _is_turned(model, tensors, module) else weight
    if "lm_head" not in base:  # It is tied to the embedding.
        (table,) = (name for name in base if name.endswith("embed_tokens"))
        base["lm_head"] = base[table].T
    return base


def write_merged(model, folder, adapter, twin):
    """Writes `folder`'s checkpoint to `twin`, with the adapter merged into it as PEFT would."""
    tensors = _tensors(model, folder)
    for module, weight in base_weights(model, folder).items():
        if module in adapter:
            a, b, scale, magnitude = adapter[module]
            weight = weight + scale * (b.astype(np.float64) @ a)
            if magnitude is not None:
                weight *= (magnitude / np.linalg.norm(weight, axis=-1))[..., None]
        weight = weight.swapaxes(-1, -2) if _is_turned(model, tensors, module) else weight
        tensors[_name_in(tensors, module)] = torch.tensor(weight).float().contiguous()
    shutil.copytree(folder, twin)
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return twin


def _tensors(model, folder):
    return Checkpoint.of(model.config, load_file(folder / "model.safetensors")).source.tensors


def _name_in(tensors, module):
    return module if module in tensors else f"{module}.weight"


def _is_turned(model, tensors, module):
    """An embedding is stored as [inputs, outputs]. So are both stacks of experts, if either is."""
    targets = model.manifest.adapter_targets
    if not targets[module].experts:
        return targets[module].is_embedding
    parent = module.rpartition(".")[0]
    return any(
        tensors[_name_in(tensors, name)].shape[1:] != target[:2]
        for name, target in targets.items()
        if target.experts and name.startswith(f"{parent}.") and _name_in(tensors, name) in tensors
    )


def fill_slots(ranks, adapters):
    """`ranks` are rank 0's worker and any other ranks, which must be idle."""
    for rank in ranks:
        runner = rank.executor.runner
        for slot, adapter in enumerate(adapters, start=1):
            write_slot(runner.ops, runner.model, slot, adapter)


class FixedSlots(StepHook):
    """Gives the request of each id its slot."""

    def __init__(self, slots):
        self._slots = slots

    def before_launch(self, plan, step):
        step.row_inputs[ADAPTER_SLOTS] = [
            self._slots[sequence.request.id]
            for sequence, start, end in plan.chunks
            for _ in range(end - start)
        ]


def logprobs_in_slots(worker, prompts, slots=None, new_tokens=4):
    """Runs the prompts together. Returns the log-probabilities of each one and of its reply."""
    if slots:
        worker.driver.hooks.append(FixedSlots(slots))
    params = SamplingParams(
        max_tokens=new_tokens,
        temperature=0,
        logprobs=0,
        prompt_logprobs=0,
        logit_bias=dict.fromkeys(range(256, 263), -100),
    )
    for index, prompt in enumerate(prompts):
        worker.handle(Submit(Request(index, prompt, len(prompt), params, 0, [])))
    logprobs = [[] for _ in prompts]
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            scores = (*output.prompt_scores, *output.scores)
            logprobs[output.id] += [score.logprob for score in scores]
    if slots:
        worker.driver.hooks.pop()
    return logprobs
