"""`--load-format dummy` makes random weights in any format."""

import json

import pytest

from stoker import LLM, SamplingParams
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
