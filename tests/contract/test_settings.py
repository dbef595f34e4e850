"""Settings take vLLM's spellings, and a bad value is refused by name."""

import pytest

from stoker.args import flags
from stoker.args.parser import Parser
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from support.commands import parse_flags


@pytest.mark.parametrize(
    "config, words",
    [
        ({"method": "eagle3"}, "ngram, mtp, draft_model, not 'eagle3'"),
        ({"num_speculative_tokens": 3}, 'needs a "method"'),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 10**6}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "exceeds"),
        ({"method": "ngram", "rejection_sample_method": "synthetic"}, "rejection_sample_method"),
        ({"method": "draft_model"}, 'needs a "model"'),
        ("ngram", "--speculative-config is invalid"),
    ],
)
def test_a_bad_config_is_refused(config, words):
    with pytest.raises(StartupError, match=words):
        Settings(model="", speculative_config=config)


def test_vllms_spellings():
    def read(**config):
        return Settings(model="", speculative_config=config).speculation

    assert read(method="qwen3_next_mtp", draft_tensor_parallel_size=1).method == "mtp"
    assert read(model="[ngram]").method == read(method="NGRAM_GPU").method == "ngram"
    assert read(model="org/small").method == "draft_model"
    assert read(method="ngram", prompt_lookup_max=4).prompt_lookup_min == 4
    assert read(method="[ngram]").method == read(model="ngram_gpu").method == "ngram"
    assert read(method="mtp", rejection_sample_method="standard", parallel_drafting=False)
    flags = parse_flags("--spec-model", "7", "--spec-tokens", 2, "-sc", '{"quantization": "int8"}')
    config = read(**flags.speculative_config)
    assert (config.model, config.num_speculative_tokens, config.quantization) == ("7", 2, "int8")
    assert read(**parse_flags("--spec_method=mtp").speculative_config).method == "mtp"


def test_the_image_limit_in_every_spelling():
    parser = Parser()
    flags.add_arguments(parser)
    for words in (
        ["--limit-mm-per-prompt", '{"image": 8, "video": 0}'],
        ["--limit_mm_per_prompt.image", "8", "--limit-mm-per-prompt.video=0"],
        ["--limit-mm-per-prompt.image.count", "8", "--limit-mm-per-prompt", '{"video": 0}'],
    ):
        settings = Settings(
            model="", limit_mm_per_prompt=parser.parse_args(words).limit_mm_per_prompt
        )
        assert (settings.image_limit, settings.language_model_only) == (8, False)
    assert Settings(model="", limit_mm_per_prompt={"image": 0}).language_model_only
    for bad in ({"image": -1}, {"imgae": 1}, {"image": "many"}, 8):
        with pytest.raises(StartupError, match="--limit-mm-per-prompt"):
            Settings(model="", limit_mm_per_prompt=bad)


@pytest.mark.parametrize(
    "name, value",
    [("step_timeout", bad) for bad in (0, -1, float("nan"), float("inf"), "soon", True)]
    + [("scheduling_policy", "random")],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name.replace("_", "-")):
        Settings(model="", **{name: value})
