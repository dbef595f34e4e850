"""`--load-format dummy` makes random weights in any format."""

import json

import pytest

from stoker import LLM, SamplingParams
from support.checkpoints.microscaled import MICROSCALED
from support.files import CONFIGS
from support.marks import full
from support.worker.on_triton import generate, requests, start_on_triton


@pytest.mark.parametrize(
    "method", [pytest.param(None, marks=pytest.mark.full), "awq", "gptq", "fp8", "exl3"]
)
def test_dummy_weights_need_only_the_config(tiny, tmp_path, method):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(tiny / name)
    config = json.loads((tiny / "config.json").read_text())
    config["quantization_config"] = method and {"quant_method": method, "desc_act": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if method:
        worker, plan = start_on_triton(tmp_path, backend="native", load_format="dummy")
        assert " and " in plan.dtype and generate(worker, requests(5, tokens=3)).isfinite().all()
        return
    with LLM(tmp_path, load_format="dummy", backend="native") as llm:
        (result,) = llm.generate("a", SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    "name",
    [name if name in ("nvfp4", "modelopt mxfp4") else full(name) for name in MICROSCALED],
)
def test_dummy_scales_of_one_byte_give_finite_answers(tmp_path, name):
    config = json.loads((CONFIGS / "tiny-gpt-oss.json").read_text())
    config |= {"hidden_size": 64, "intermediate_size": 32}
    config["quantization_config"] = MICROSCALED[name].config
    (tmp_path / "config.json").write_text(json.dumps(config))
    worker, plan = start_on_triton(tmp_path, backend="native", load_format="dummy")
    assert " and " in plan.dtype and generate(worker, requests(5, tokens=3)).isfinite().all()


@pytest.mark.parametrize("name", ["tiny-glm5-next", "tiny-qwen3-next", full("tiny-qwen4-exp")])
def test_dummy_weights_include_the_mtp_layer_that_speculation_needs(tmp_path, name):
    (tmp_path / "config.json").write_text((CONFIGS / f"{name}.json").read_text())
    mtp = {"method": "mtp", "num_speculative_tokens": 1}
    worker, _ = start_on_triton(
        tmp_path, backend="native", load_format="dummy", speculative_config=mtp
    )
    assert generate(worker, requests(5, tokens=3)).isfinite().all()
