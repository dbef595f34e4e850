"""Checks a GGUF's MTP layer, and that its quantised tensors are read right and stay packed."""

import numpy as np

from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.worker.model.gguf import gguf_tensors
from stoker.worker.speculation.draft_runner import ComputeDraftLogits
from support.gguf.twins import logprobs_of
from support.worker.drafts import watch_command
from support.worker.in_process import start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

MTP = {"method": "mtp", "num_speculative_tokens": 2, "enable_adaptive_verification": False}


def draft_logits(model):
    logits = []
    worker = start_worker(model, MTP, dtype="float32")
    watch_command(worker, ComputeDraftLogits, lambda _, rows: logits.append(rows.copy()))
    logprobs_of(worker)
    return np.concatenate(logits)


def assert_same_drafts(gguf_path, folder):
    np.testing.assert_allclose(draft_logits(gguf_path), draft_logits(folder), atol=5e-4, rtol=0)


def logprobs_on_ranks(model, layout, **settings):
    settings = {"dtype": "float32", "max_model_len": 256} | parallel_settings(layout) | settings
    with ranks_in_threads(model, **settings) as (worker, *_):
        return logprobs_of(worker)


def decoded_tensors(path):
    """Returns the names of the quantised tensors that a layer gets as floats, wholly or in part."""
    files = resolve(Settings(model=str(path)), needs_tokenizer=False)
    floats = "F32", "F16", "BF16"
    return {
        tensor.view.name
        for tensor in gguf_tensors(files).values()
        if tensor.dtype in floats
        and hasattr(tensor, "view")
        and files.gguf.tensors[tensor.view.name].dtype not in floats
    }
