"""Programs that were written against the first release keep working.

`record_release.py` recorded what that release offered. Names may be added, and none removed.
`cli/test_batch.py` resumes a batch's output that the release wrote.
"""

import json

import pytest

from stoker.models.registry import read_config
from support import public_surface
from support.checkpoints.tiny import SIZES
from support.files import ROOT

RELEASE = json.loads((ROOT / "tests/vectors/release-1.json").read_text())


def lost(part, offered):
    """What the release had in this part of its surface, and is now missing."""
    missing = {name: {*had} - {*offered.get(name, ())} for name, had in RELEASE[part].items()}
    return {name: sorted(entries) for name, entries in missing.items() if entries}


def test_flags_and_config_files(tmp_path):
    assert lost("flags", public_surface.flags() | public_surface.config_values(tmp_path)) == {}


def test_python_names_and_arguments(llm):
    assert lost("python", public_surface.python_names(llm)) == {}


def test_routes_reply_fields_and_metrics(scripted):
    assert lost("http", public_surface.replies(scripted) | public_surface.routes(scripted)) == {}
    assert lost("metrics", public_surface.metrics(scripted)) == {}


def test_prompts_may_be_anything_that_python_can_iterate_over(llm):
    class Dataset:
        def __getitem__(self, index):
            return ["a", "b"][index]

    assert [result.prompt for result in llm.generate(Dataset(), use_tqdm=False)] == ["a", "b"]


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_a_stray_sliding_window_only_limits_the_context(tmp_path, model_type):
    """Llama configs that were converted from Mistral's often keep one."""
    config = {"model_type": model_type, "sliding_window": 64} | SIZES
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path).context_limit == 64
    with pytest.raises(ValueError, match="use --max-model-len 64"):
        read_config(tmp_path, max_model_len=65)


@pytest.mark.parametrize(
    "blank", [{"name": None, "arguments": None}, {"name": "", "arguments": ""}]
)
def test_a_blank_function_call_in_a_history_is_no_call(scripted, blank):
    def prompt(**more):
        messages = [
            *public_surface.TALK,
            {"role": "assistant", "content": "a", **more},
            *public_surface.TALK,
        ]
        return scripted.post("/tokenize", messages=messages)["tokens"]

    assert prompt(function_call=blank) == prompt()


def test_a_responses_labels_may_be_numbers(scripted):
    reply = scripted.post("/v1/responses", input="a", prompt_cache_key=7, safety_identifier=None)
    assert (reply["prompt_cache_key"], reply["safety_identifier"]) == ("7", None)
