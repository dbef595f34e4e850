"""`--enable-step-profile` accounts for a step's time and bytes."""

import re

import numpy as np
import pytest

from stoker import LLM, SamplingParams
from stoker.ops.interface import Batch
from stoker.worker.step.profile import _num_cached_tokens_read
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
    of_limit = [cells[3] for cells in rows.values() if len(cells) == 4]
    assert of_limit and all(each == "cached" or int(each[:-1]) <= 100 for each in of_limit)
    layers = 4 if "qwen" in name else 3
    assert float(rows["moe"][2]) == pytest.approx(layers * 2 * 3 * 32 * 4096 * 4 / 1e6, abs=0.1)


@pytest.mark.parametrize(("window", "num_tokens"), [(None, 41 + 50 - 32), (8, 8 + 9)])
def test_a_shared_page_counts_once_and_a_window_only_its_own_tokens(window, num_tokens):
    batch = Batch(
        positions=np.array([40, 48, 49]),
        slot_mapping=None,
        query_starts=np.array([0, 1, 3]),
        page_table=np.array([[7, 8, 1, 0], [7, 8, 2, 3]]),
        state_slots=None,
    )
    assert _num_cached_tokens_read(batch, 3, window) == num_tokens
