"""The launch lines of the two target deployments, on small random checkpoints."""

import shlex

import pytest
import torch

from support.checkpoints import real_layout
from support.checkpoints.oracle import oracle_logprobs, prose_tokens
from support.checkpoints.tiny import load_oracle
from support.files import CONFIGS, SMOL, downloaded, outside_file
from support.http.server import serve

LINES = {
    "glm5-next": """--chat-template {template} --enable-auto-tool-choice --tool-call-parser glm47
        --reasoning-parser glm45 --dtype bfloat16 --max-model-len 327680
        --generation-config {folder} --load-format safetensors
        --attention-backend FLASHINFER_MLA_SPARSE_SM120 --moe-backend b12x --tensor-parallel-size 2
        --decode-context-parallel-size 2 --dcp-comm-backend a2a --enable-expert-parallel
        --disable-custom-all-reduce --gpu-memory-utilization 0.97 --kv-cache-dtype fp8_ds_mla
        --enable-prefix-caching --enable-chunked-prefill
        --limit-mm-per-prompt '{{"image":8,"video":0}}' --max-num-batched-tokens 2048
        --max-num-seqs 4""",
    "qwen3-next": """--host 127.0.0.1 --trust-remote-code --max-model-len 16384
        --tensor-parallel-size 2 --gpu-memory-utilization 0.98 --max-num-seqs 32""",
}


@pytest.mark.full
@pytest.mark.parametrize(
    "name, pack, bound",
    [
        ("glm5-next", real_layout.int4, 0.19),
        ("glm5-next", real_layout.exl3, 0.19),
        ("qwen3-next", real_layout.int4, 0.1),
    ],
)
def test_the_target_deployments_launch_lines(tmp_path, name, pack, bound):
    """But for their address and name: tests listen on loopback only."""
    template = outside_file("reference/configs/glm-5.3-flash.chat_template.jinja")
    downloaded(SMOL)
    torch.manual_seed(0)
    real_layout.build(CONFIGS / f"small-{name}.json", tmp_path)
    real_layout.pack_experts(tmp_path, pack)
    flags, text = (
        shlex.split(LINES[name].format(folder=tmp_path, template=template)),
        prose_tokens(tmp_path),
    )
    with serve(tmp_path, *flags) as server:
        asked = {"max_tokens": 64, "seed": 1, "ignore_eos": True, "echo": True, "logprobs": 0}
        (reply,) = server.post("/v1/completions", prompt=text, return_token_ids=True, **asked)[
            "choices"
        ]
        server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=4
        )
    tokens = text + reply["token_ids"][-64:]
    want = oracle_logprobs(load_oracle(tmp_path / "unpacked"), tokens[:-1])
    want = want.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    error = (torch.tensor(reply["logprobs"]["token_logprobs"][1:]) - want).abs()
    print(f"{name}, {pack.__name__}: mean error {error[:-64].mean():.4f}, {error[-64:].mean():.4f}")
    assert error[:-64].mean() < bound and error[-64:].mean() < bound
