"""What a model's files and the flags say of pooling, and what is refused."""

import json
from operator import attrgetter

import pytest
from torch.nn import Tanh

from stoker.contract.errors import StartupError
from stoker.contract.pooling import PoolerConfig
from stoker.contract.settings import Settings
from stoker.models.registry import read_config
from stoker.models.resolve import resolve, resolve_without_weights
from stoker.planner import command as plan
from support.checkpoints import tiny
from support.checkpoints.editing import edit_json
from support.checkpoints.encoders import write_modules
from support.commands import plan_facts

EMBEDS = ("embed", "token_embed")
CLASSIFIES = ("classify", "token_classify")
TYPES = {"Bert": "bert", "Qwen3": "qwen3", "Llama": "llama", "Gemma3": "gemma3_text"}
IDENTITY = "torch.nn.modules.linear.Identity"
YES_OR_NO = {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}


def write_config(folder, name="BertModel", **fields):
    model_type = next(kind for prefix, kind in TYPES.items() if name.startswith(prefix))
    config = tiny.SIZES | {"architectures": [name], "model_type": model_type} | fields
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)


def files_of(folder, **settings):
    return resolve_without_weights(Settings(model=str(folder), **settings))[1]


def pooling_of(folder, **settings):
    return files_of(folder, **settings).pooling


def refusal(folder, **settings):
    with pytest.raises(StartupError) as raised:
        files_of(folder, **settings)
    return str(raised.value)


@pytest.mark.parametrize(
    "name, settings, tasks, kind",
    [
        ("BertModel", {}, EMBEDS, "CLS"),
        ("BertForMaskedLM", {}, EMBEDS, "CLS"),
        ("BertForSequenceClassification", {}, ("classify",), "CLS"),
        ("BertForSequenceClassification", {"convert": "embed"}, EMBEDS, "CLS"),
        ("BertForTokenClassification", {}, ("token_classify",), "CLS"),
        ("Qwen3Model", {}, EMBEDS, "LAST"),
        ("Gemma3TextModel", {}, EMBEDS, "LAST"),
        ("LlamaForSequenceClassification", {}, CLASSIFIES, "LAST"),
        ("LlamaForCausalLM", {"runner": "Pooling"}, EMBEDS, "LAST"),
        ("LlamaForCausalLM", {"convert": "classify"}, CLASSIFIES, "LAST"),
        ("LlamaForCausalLM", {"task": "embed"}, EMBEDS, "LAST"),
        ("BertModel", {"pooler_config": {"pooling_type": "mean"}}, EMBEDS, "MEAN"),
        ("BertModel", {"pooler_config": PoolerConfig(task="token_embed")}, EMBEDS[::-1], "CLS"),
    ],
)
def test_the_tasks_and_the_pooling(tmp_path, name, settings, tasks, kind):
    write_config(tmp_path, name)
    model = pooling_of(tmp_path, **settings)
    assert (model.tasks, model.sequence_pooling, model.use_activation) == (tasks, kind, True)


def test_a_pooling_module_makes_a_language_model_pool_unless_it_is_told_not_to(tmp_path):
    write_config(tmp_path, "Qwen3ForCausalLM")
    assert pooling_of(tmp_path) is None
    write_modules(tmp_path, "lasttoken", normalize=False)
    model = pooling_of(tmp_path)
    assert (model.tasks, model.sequence_pooling, model.use_activation) == (EMBEDS, "LAST", False)
    assert pooling_of(tmp_path, pooler_config={"use_activation": True}).use_activation
    assert pooling_of(tmp_path, runner="generate") is None


@pytest.mark.parametrize(
    "config, kind",
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "CLS"),
        ({"pooling_mode_lasttoken": True, "include_prompt": True}, "LAST"),
        ({"pooling_mode": ["Max"]}, "MAX"),
        ({"word_embedding_dimension": 48}, "MEAN"),
    ],
)
def test_each_form_of_the_pooling_config(tmp_path, config, kind):
    write_config(tmp_path)
    write_modules(tmp_path)
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (tmp_path / "1_Pooling/config.json").write_text(text, encoding="utf-8-sig")
    assert pooling_of(tmp_path).sequence_pooling == kind


def test_the_prompts_and_the_length(tmp_path):
    write_config(tmp_path)
    prompts = {"query": "q: ", "document": ""}
    write_modules(tmp_path, include_prompt=False, prompts=prompts, default_prompt_name="query")
    read = attrgetter("prompts", "default_prompt_name", "include_prompt")
    assert read(pooling_of(tmp_path)) == (prompts, "query", False)

    def default_length():
        return read_config(files_of(tmp_path)).default_max_model_len

    edit_json(tmp_path / "tokenizer_config.json", model_max_length=10**30)
    assert default_length() == 1024
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=300)
    assert default_length() == 300
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=100, do_lower_case=True)
    assert default_length() == 100 and pooling_of(tmp_path).do_lower_case
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=5000)
    assert default_length() == 1024


@pytest.mark.parametrize(
    "fields, activation, labels",
    [
        ({}, "softmax", ("LABEL_0", "LABEL_1")),
        ({"id2label": {"1": "b", "2": "c", "0": "a"}}, "softmax", ("a", "b", "c")),
        ({"num_labels": 1}, "sigmoid", ("LABEL_0",)),
        ({"problem_type": "multi_label_classification"}, "sigmoid", ("LABEL_0", "LABEL_1")),
        ({"num_labels": 1, "problem_type": "regression"}, "identity", ("LABEL_0",)),
        ({"num_labels": 1, "sbert_ce_default_activation_function": IDENTITY}, "identity", None),
        ({"sentence_transformers": {"activation_fn": IDENTITY}}, "identity", None),
        (YES_OR_NO, "sigmoid", ("LABEL_0",)),
    ],
)
def test_a_classifiers_activation_and_labels(tmp_path, fields, activation, labels):
    write_config(tmp_path, "Qwen3ForSequenceClassification", **fields)
    model = pooling_of(tmp_path)
    assert model.score_activation == activation and labels in (None, model.labels)
    assert model.use_sep_token == (fields is not YES_OR_NO)


def test_qwen3s_embedder_is_matryoshka_although_its_config_does_not_say_so(tmp_path):
    for name, is_matryoshka in (("Qwen3-Embedding-0.6B", True), ("other", False)):
        (folder := tmp_path / name).mkdir()
        write_config(folder, "Qwen3Model")
        assert pooling_of(folder).is_matryoshka == is_matryoshka
        other = {"is_matryoshka": not is_matryoshka}
        assert pooling_of(folder, hf_overrides=other).is_matryoshka != is_matryoshka


@pytest.mark.parametrize(
    "name, settings, cause",
    [
        ("BertModel", {"runner": "generate"}, "cannot generate"),
        ("LlamaForSequenceClassification", {"runner": "generate"}, "cannot generate"),
        ("LlamaForCausalLM", {"runner": "generate", "convert": "embed"}, "--runner pooling"),
        ("LlamaForCausalLM", {"pooler_config": {"task": "embed"}}, "--runner pooling"),
        ("LlamaBidirectionalModel", {}, "is not supported"),
        ("BertForQuestionAnswering", {}, "is not supported"),
        ("Qwen3Model", {"hf_overrides": {"is_causal": False}}, "is_causal"),
        ("Qwen3Model", {"speculative_config": {"method": "ngram"}}, "--speculative-config"),
        ("Qwen3Model", {"runner": "pooling", "model_impl": "transformers"}, "with pooling"),
        ("Qwen3Model", {"hf_overrides": {"classifier_from_token": ["a"]}}, "needs a method"),
        (
            "Qwen3Model",
            {"hf_overrides": YES_OR_NO | {"classifier_from_token": ["n", "yes"]}},
            "'yes' is not a token",
        ),
        ("BertModel", {"hf_overrides": YES_OR_NO}, "only a decoder"),
        ("BertModel", {"hf_overrides": {"matryoshka_dimensions": "all"}}, "matryoshka_dimensions"),
        ("BertModel", {"pooler_config": {"normalize": True}}, "use_activation"),
        ("BertModel", {"pooler_config": {"pooling": "CLS"}}, "unknown field `pooling`"),
        ("BertModel", {"pooler_config": {"pooling_type": "SUM"}}, "pooling_type"),
        ("BertModel", {"pooler_config": {"task": "classify"}}, "no task classify"),
        ("BertModel", {"pooler_config": {"dimensions": 8}}, "Matryoshka"),
        ("BertModel", {"pooler_config": {"logit_mean": 1}}, "logit_mean does not apply"),
        ("BertModel", {"pooler_config": {"logit_sigma": 0}}, "logit_sigma"),
        ("BertModel", {"pooler_config": {"step_tag_id": 3}}, "STEP"),
        ("BertModel", {"pooler_config": [1]}, "--pooler-config"),
    ],
)
def test_bad_settings_are_refused(tmp_path, name, settings, cause):
    write_config(tmp_path, name)
    assert cause in refusal(tmp_path, **settings)


@pytest.mark.parametrize(
    "file, changes, cause",
    [
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "'cls and mean' is not impl"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "'attention' is not impl"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "'os.system' is not impl"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual True is not impl"),
        ("2_Dense/config.json", {"in_features": 50}, "takes 50 values"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "'x' is not one of"),
    ],
)
def test_a_bad_module_config_is_refused(tmp_path, file, changes, cause):
    write_config(tmp_path)
    write_modules(tmp_path, dense=[(48, 8, Tanh)])
    edit_json(tmp_path / file, **changes)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    "index, changes, cause",
    [
        (2, {"type": "sentence_transformers.models.LayerNorm"}, "LayerNorm' is not implemented"),
        (2, {"type": "pylate.models.Dense"}, "'pylate.models.Dense' is not implemented"),
        (3, {"type": "sentence_transformers.models.Pooling"}, "Pooling after Dense"),
        (1, {"path": "../1_Pooling"}, "is not a folder within"),
        (2, {"path": "/2_Dense"}, "is not a folder within"),
        (1, {"path": "absent"}, "absent/config.json"),
        (1, {"type": 5}, "modules.json"),
    ],
)
def test_a_bad_list_of_modules_is_refused(tmp_path, index, changes, cause):
    write_config(tmp_path)
    write_modules(tmp_path, dense=[(48, 8, Tanh)])
    modules = json.loads((tmp_path / "modules.json").read_text())
    modules[index] |= changes
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    "fields, warning",
    [
        ({"modality_config": {"text": {}}, "processing_kwargs": {}}, None),
        ({"modality_config": {"text": {}, "message": {}}}, "send each text in messages"),
        ({"processing_kwargs": {"text": {"max_length": 8}}}, "sets processing_kwargs"),
    ],
)
def test_a_setting_that_would_change_the_tokens_is_warned_of(tmp_path, caplog, fields, warning):
    write_config(tmp_path, "Qwen3Model")
    write_modules(tmp_path)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(fields))
    assert pooling_of(tmp_path).task == "embed"
    assert warning in caplog.text if warning else not caplog.text


def test_a_dense_module_without_safetensors_is_never_left_out(tmp_path):
    write_config(tmp_path)
    write_modules(tmp_path, dense=[(48, 8, Tanh)])
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    with pytest.raises(StartupError, match=r"2_Dense/model\.safetensors is missing"):
        resolve(Settings(model=str(tmp_path)))


def test_a_plan_shows_the_pooling_and_an_encoders_lack_of_a_cache(tmp_path):
    write_config(tmp_path)
    without_dense = plan_facts(tmp_path, "--dtype float32")["weight_bytes_per_rank"]
    write_modules(tmp_path, dense=[(48, 16, Tanh)], length=100)
    facts = plan_facts(tmp_path, "--dtype float32")
    assert facts["pooling"] == "embed (16 dimensions, MEAN pooling, normalised); also token_embed"
    assert facts["weight_bytes_per_rank"] == without_dense + 4 * (48 * 16 + 16)
    assert facts["fits"] and facts["max_model_len"] == 100
    assert facts["cache_tokens"] == facts["ranks"][0]["cache"] == 0
    assert facts["decode_tokens_per_second"] is None
    shown = "\n".join(plan._lines(facts))
    assert "Cache     none" in shown and "Pooling   embed" in shown and "Decode" not in shown

    write_config(tmp_path, max_position_embeddings=2**20)
    write_modules(tmp_path)
    facts = plan_facts(tmp_path, "--device-memory 2GiB")
    assert not facts["fits"] and facts["settings_that_fit"][0].startswith("--max-model-len")

    write_config(tmp_path, "Qwen3Model")
    assert plan_facts(tmp_path)["cache_tokens"] > 0
