"""LongRoPE and dynamic NTK, whose frequencies follow the longest context that is served."""

import json
import random

import pytest
import torch

from stoker import SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.messages import Request, Submit
from stoker.models.registry import read_config
from support.checkpoints.oracle import oracle_logprobs
from support.checkpoints.tiny import SIZES, write_model
from support.worker.in_process import start_worker

ORIGINAL = 64
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 700.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.1, 1.4, 2.0],
    "long_factor": [1.3, 5.0, 14.0],
}
PHI3 = {"original_max_position_embeddings": ORIGINAL, "rope_parameters": LONGROPE}
DYNAMIC = {
    "max_position_embeddings": ORIGINAL,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 700.0, "factor": 3.0},
}


@pytest.mark.parametrize("model_type, settings", [("phi3", PHI3), ("llama", DYNAMIC)], ids=str)
@pytest.mark.parametrize("max_model_len", [None, ORIGINAL, ORIGINAL + 1, 150])
def test_a_full_context_matches_one_pass_of_transformers(
    tmp_path, model_type, settings, max_model_len
):
    oracle = write_model(tmp_path, model_type, **settings)
    worker = start_worker(
        tmp_path, dtype="float32", max_model_len=max_model_len, max_num_batched_tokens=24
    )
    length = max_model_len or ORIGINAL
    assert worker.declaration.max_model_len == length

    tokens = random.Random(0).choices(range(250), k=length - 10)
    params = SamplingParams(max_tokens=10, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    worker.handle(Submit(Request(0, list(tokens), len(tokens), params, 1, [])))
    got = []
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            tokens += output.tokens
            got += [score.logprob for score in (*output.prompt_scores, *output.scores)]
    want = oracle_logprobs(oracle, tokens)[range(length - 1), tokens[1:]]
    assert (torch.tensor(got) - want).abs().max() < 1e-4


def config_of(folder, model_type, settings, max_model_len=None):
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type} | settings))
    return read_config(folder, max_model_len)


def test_the_limits_are_vllms(tmp_path):
    assert config_of(tmp_path, "llama", DYNAMIC).context_limit == 3 * ORIGINAL
    assert config_of(tmp_path, "phi3", PHI3).context_limit == SIZES["max_position_embeddings"]


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi_3_has_older_names_for_longrope(tmp_path, name):
    scaling = {key: value for key, value in LONGROPE.items() if key != "rope_type"}
    older = PHI3 | {"rope_parameters": None, "rope_scaling": scaling | {"type": name}}
    assert config_of(tmp_path, "phi3", older, 100) == config_of(tmp_path, "phi3", PHI3, 100)


@pytest.mark.parametrize("changes", [{"long_factor": [1.0]}, {"long_mscale": 1.2}, {"alpha": 9}])
def test_settings_that_do_not_fit_are_refused_by_name(tmp_path, changes):
    with pytest.raises(StartupError, match=next(iter(changes))):
        config_of(tmp_path, "phi3", PHI3 | {"rope_parameters": LONGROPE | changes})
