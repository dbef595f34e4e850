"""lm-eval's vLLM backend runs on Stoker when nothing but the package's name is changed."""

import importlib.util
import json
import sys
import types
from pathlib import Path

import pytest
import torch

from support.checkpoints.peft_adapters import write_adapter
from support.files import SMOL, downloaded

pytestmark = pytest.mark.full

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "Rome", "a cat"], "label": 0},
    {"question": "One, two, three,", "choices": ["blue", "four", "Monday"], "label": 1},
    {"question": "The opposite of hot is", "choices": ["green", "table", "cold"], "label": 2},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 10, "do_sample": False},
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
}


@pytest.fixture(scope="module")
def lm_eval(tmp_path_factory):
    """Has the backend "stoker", whose source is that of "vllm" with that word replaced."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        package = pytest.importorskip("lm_eval")
        original = Path(importlib.util.find_spec("lm_eval.models.vllm_causallms").origin)
        backend = types.ModuleType("stoker_causallms")
        patch.setitem(sys.modules, backend.__name__, backend)
        source = original.read_text().replace("vllm", "stoker")
        exec(compile(source, original, "exec"), vars(backend))
        yield package


def test_it_gives_the_results_of_the_transformers_backend(lm_eval, tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    shared |= {"test_split": "test", "doc_to_text": "question"}
    arguments = {"pretrained": str(downloaded(SMOL)), "dtype": "float32"}

    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    def evaluate(model, **options):
        tasks = [shared | task | {"task": name} for name, task in TASKS.items()]
        manager = TaskManager(include_defaults=False)
        options |= {"tasks": tasks, "task_manager": manager, "bootstrap_iters": 0}
        result = lm_eval.simple_evaluate(model, **options)
        samples = result["samples"]
        replies = {name: [each["filtered_resps"] for each in samples[name]] for name in TASKS}
        return replies, result["results"]["choose"]["acc,none"]

    stoker = get_model("stoker")(**arguments)
    reference = get_model("hf")(**arguments, device="cpu")
    assert stoker.max_length == reference.max_length
    for apply_chat_template in (False, True):
        ours, accuracy = evaluate(stoker, apply_chat_template=apply_chat_template)
        theirs, expected_accuracy = evaluate(reference, apply_chat_template=apply_chat_template)
        assert accuracy == expected_accuracy > 0
        assert ours["write"] == theirs["write"] and all(text for (text,) in ours["write"])
        for own, other in zip(ours["perplexity"], theirs["perplexity"], strict=True):
            assert own == pytest.approx(other, abs=1e-3)
        for own, other in zip(ours["choose"], theirs["choose"], strict=True):
            assert own == [(pytest.approx(logprob, abs=1e-3), top) for logprob, top in other]
    stoker.model.close()


def test_it_scores_with_an_adapter(lm_eval, tiny, tmp_path):
    from lm_eval.api.registry import get_model

    merged = write_adapter(tmp_path / "adapter", tiny, seed=1)
    backend = get_model("stoker")(
        str(tiny), dtype="float32", max_model_len=64, lora_local_path=str(tmp_path / "adapter")
    )
    tokens = list(b"Once upon")
    with backend.model:
        ((logprob, _),) = backend._loglikelihood_tokens([(None, tokens[:1], tokens[1:])])
    loss = merged(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.item()
    assert logprob == pytest.approx(-loss * (len(tokens) - 1), abs=1e-3)
