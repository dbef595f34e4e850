"""`--enable-step-profile` accounts for a step's time and bytes."""

import re

import pytest

from stoker import LLM, SamplingParams
from support.checkpoints.tiny import write_hybrid
from support.marks import full


@pytest.mark.parametrize("name", [full("tiny-qwen3-next"), "tiny-glm5-next"])
def test_a_profile_accounts_for_the_step_and_changes_no_bit(tmp_path, capfd, name):
    write_hybrid(tmp_path, name, hidden_size=32, moe_intermediate_size=4096)
    params = SamplingParams(seed=1, max_tokens=9, logprobs=1, ignore_eos=True)
    replies = []
    for profiled in (False, True):
        with LLM(tmp_path, dtype="float32", enable_step_profile=profiled) as llm:
            replies.append(llm.generate([[5] * 40], params, use_tqdm=False)[0].outputs)
    assert replies[0] == replies[1]
    text = capfd.readouterr().err
    assert "1 steps of over 32 tokens, 40 on average" in text
    table = text.split("Profile of 8 steps of 1 token")[1].split("Profile")[0]
    rows = {name: cells.split() for name, cells in re.findall(r"\n  (\S+(?: \S+)?)  +(.*)", table)}
    shares = [float(cells[1][:-1]) for name, cells in rows.items() if cells[1].endswith("%")]
    assert sum(shares) == pytest.approx(200, abs=1) and {"outside kernels", "all"} < rows.keys()
    layers = 4 if "qwen" in name else 3
    assert float(rows["moe"][2]) == pytest.approx(layers * 2 * 3 * 32 * 4096 * 4 / 1e6, abs=0.1)
