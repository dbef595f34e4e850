"""Has PEFT make adapters with random weights, and scores tokens with their merged twins."""

import json
import shutil
import warnings

import peft
import safetensors.torch
import torch

from stoker import SamplingParams
from stoker.lora.request import LoRARequest
from support.checkpoints.tiny import load_oracle

TOKENS = [(37 * index + 11) % 256 for index in range(41)]
SCORE_PROMPT = SamplingParams(max_tokens=1, prompt_logprobs=0, temperature=0)
_ids = iter(range(1, 10**6))


def write_adapter(folder, base, *, seed=0, model=None, merge=True, **config):
    """Saves an adapter for the checkpoint in `base`, and returns the model with it merged in."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT remarks on tied and on saved embeddings.
        adapted = peft.get_peft_model(
            model or load_oracle(base), peft.LoraConfig(**defaults | config)
        ).eval()
        with torch.no_grad():
            for name, tensor in adapted.named_parameters():
                if "magnitude" in name:
                    tensor.mul_(1 + 0.1 * torch.randn_like(tensor))
                elif "lora_" in name or "modules_to_save" in name:
                    tensor.normal_(0, 0.08)
        adapted.save_pretrained(folder)
        return adapted.merge_and_unload() if merge else adapted


def edited_copy(adapter, folder, edit_tensors=None, **fields):
    """Copies an adapter, with changes to its config. `edit_tensors` returns the new tensors."""
    shutil.copytree(adapter, folder)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    if edit_tensors:
        file = folder / "adapter_model.safetensors"
        tensors = edit_tensors(safetensors.torch.load(file.read_bytes()))
        safetensors.torch.save_file({k: v.contiguous().clone() for k, v in tensors.items()}, file)
    return folder


def request_for(folder, **options):
    """Returns a `LoRARequest` with an id that no other has."""
    return LoRARequest(folder.name, next(_ids), str(folder), **options)


def twin_logprobs(twin, tokens=TOKENS):
    """Returns the logprob that a transformers model gives each token after the first."""
    with torch.no_grad():
        logits = twin(input_ids=torch.tensor([tokens])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def served_logprobs(llm, lora_request, tokens=TOKENS):
    (output,) = llm.generate([tokens], SCORE_PROMPT, lora_request=lora_request, use_tqdm=False)
    scores = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    return [each[token].logprob for token, each in scores]
