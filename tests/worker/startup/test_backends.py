"""The settings that reach the backend."""

import pytest
import torch

from stoker import LLM, SamplingParams
from stoker.ops.builds import instruction_sets
from support.checkpoints.tiny import write_model


@pytest.mark.full
@pytest.mark.skipif("avx2" not in instruction_sets(), reason="needs a build with an integer cache")
def test_a_cache_that_is_named_bfloat16_holds_no_integers(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_ISA", "avx2")
    write_model(tmp_path, "llama", dtype=torch.bfloat16, hidden_size=96, intermediate_size=160)
    params = SamplingParams(max_tokens=0, prompt_logprobs=1)

    def scores(cache_dtype):
        with LLM(tmp_path, quantization="int4", kv_cache_dtype=cache_dtype) as llm:
            (result,) = llm.generate([list(range(3, 40))], params, use_tqdm=False)
        return result.prompt_logprobs

    assert scores("bfloat16") != scores("auto")
