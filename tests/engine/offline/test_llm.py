"""The Python API: what `LLM` takes, and how it refuses the rest."""

import io
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from tqdm import tqdm

from stoker import LLM, SamplingParams
from stoker.distributed import cleanup_dist_env_and_memory
from support.checkpoints.editing import copy_model
from support.checkpoints.tiny import END, START, VOCABULARY
from support.processes import is_running

PROMPT = list(b"Once upon a time")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"max_model_length": 5}, "no argument 'max_model_length'; did you mean max_model_len?"),
        ({"zzz": None}, "LLM has no argument 'zzz'"),
        ({"temperature": 0}, "LLM has no argument 'temperature'"),  # It is a flag of `vllm bench`.
        ({"grpc": True}, "does not support vLLM's argument 'grpc'"),
        ({"max_num_queued_reqs": 4}, "does not support vLLM's argument 'max_num_queued_reqs'"),
        ({"model": None}, "model must be a Hub id or a folder, not None"),
    ],
)
def test_a_wrong_argument_of_llm_is_a_value_error_and_a_type_error(arguments, message):
    with pytest.raises(ValueError) as raised:
        LLM(**{"model": "./not-even-read"} | arguments)
    assert isinstance(raised.value, TypeError) and str(raised.value).endswith(message)


@pytest.mark.parametrize(
    "method, arguments, named",
    [
        ("generate", [5], "prompts"),
        ("generate", ["a", {"max_tokens": 1}], "sampling_params"),
        ("generate", ["a", 5], "sampling_params"),
        ("chat", [None], "messages"),
    ],
)
def test_a_call_with_a_wrong_type_raises_both_errors_too(llm, method, arguments, named):
    with pytest.raises(ValueError, match=f"^{named} must be") as raised:
        getattr(llm, method)(*arguments)
    assert isinstance(raised.value, TypeError)


def test_an_unknown_keyword_raises_both_errors_everywhere(llm):
    for call in (SamplingParams, partial(llm.generate, "a"), partial(llm.chat, [])):
        with pytest.raises(ValueError, match="argument 'temprature'") as raised:
            call(temprature=0)
        assert isinstance(raised.value, TypeError)


def test_llm_takes_the_short_forms_of_speculation_and_unset_arguments_of_vllm(tiny):
    with LLM(tiny, spec_method="ngram", spec_tokens=3, max_model_len=64, hf_token=None) as llm:
        speculation = llm._engine.settings.speculation
    assert (speculation.method, speculation.num_speculative_tokens) == ("ngram", 3)


def test_the_clean_up_call_ends_a_deleted_model_that_a_cycle_kept(tiny):
    llm = LLM(tiny, max_model_len=64)
    pid = llm._engine.replicas[0]._ranks._processes[0]._process.pid
    llm.cycle = llm
    del llm
    cleanup_dist_env_and_memory()
    assert not is_running(pid)


def test_overrides_another_tokenizer_and_remote_code(tiny, tmp_path):
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    edited = copy_model(tiny, tmp_path / "edited", **scaling)
    bare = copy_model(tiny, tmp_path / "bare", auto_map={"AutoConfig": "own.Config"})
    (bare / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (bare / "tokenizer.json").unlink()
    settings = {"tokenizer": tiny, "trust_remote_code": True, "tensor_parallel_size": 1}
    params, scores = SamplingParams(max_tokens=1, prompt_logprobs=0), []
    for folder, more in ((edited, {}), (bare, {"hf_overrides": scaling}), (bare, {})):
        with LLM(folder, max_model_len=64, **settings, **more) as llm:
            scores.append(llm.generate("some words", params)[0].prompt_logprobs)
    assert scores[0] == scores[1] != scores[2] and not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="--enable-tower-connector-lora"):
        LLM(tiny, enable_tower_connector_lora=True)


def test_llm_takes_priorities(tiny):
    with LLM(tiny, scheduling_policy="priority") as llm:
        params = SamplingParams(seed=1)
        ranked, plain = (llm.generate(["a", "b"], params, priority=p) for p in ([1, 0], None))
        assert [each.outputs for each in ranked] == [each.outputs for each in plain]
        for bad in ([1], 0.5, [0, "high"]):
            with pytest.raises(ValueError, match="priority"):
                llm.generate(["a", "b"], priority=bad)


def reply(llm, prompt=PROMPT, **params):
    return llm.generate([prompt], SamplingParams(**params), use_tqdm=False)[0].outputs[0]


def test_prompts_in_every_form(llm):
    greedy = SamplingParams(temperature=0)
    forms = ["hi", ["hi"], {"prompt": "hi"}, {"prompt_token_ids": [104, 105]}, np.array([104, 105])]
    results = [llm.generate(form, greedy, use_tqdm=False) for form in forms]
    assert all(len(each) == 1 and each[0].prompt_token_ids == [104, 105] for each in results)
    assert len({each[0].outputs[0].text for each in results}) == 1
    assert llm.generate([], use_tqdm=False) == []


def test_chat(llm, capfd):
    talk = [{"role": "user", "content": "hi"}]
    (one,), two = llm.chat(talk), llm.chat([talk, talk], use_tqdm=False)
    assert one.prompt == "<s>user: hi</s><s>assistant: "
    assert one.prompt_token_ids == [START, *b"user: hi", END, START, *b"assistant: "]
    assert [result.prompt for result in two] == [one.prompt] * 2
    assert "1/1" in capfd.readouterr().err


def test_a_bad_call_raises_and_the_next_one_works(llm):
    changed = SamplingParams()
    changed.temperature = float("nan")
    for prompts, params, cause in [
        (["fine", ""], None, "no tokens"),
        ([[VOCABULARY]], None, "vocabulary"),
        ("\ud83d", None, "surrogate"),
        ([None], None, "token ids"),
        ("a" * 600, None, "maximum context length is 512"),
        ("a", changed, "temperature"),
        ("a", [SamplingParams()] * 2, "1 prompts but 2"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.generate(prompts, params)
    assert len(reply(llm, ignore_eos=True).token_ids) == 16


def test_a_script_needs_no_main_guard_and_imports_no_heavy_library(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from stoker import LLM, SamplingParams\n"
        f"llm = LLM(model={str(tiny)!r})\n"
        "(result,) = llm.generate('a', SamplingParams(allowed_token_ids=[65], max_tokens=3))\n"
        "print(result.outputs[0].text, {'torch', 'transformers'} & {*sys.modules})\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "AAA set()\n")
    assert "Loading weights" in done.stderr


def test_without_detokenizing_there_are_only_ids(llm):
    usual, bare = (reply(llm, seed=1, logprobs=1, detokenize=each) for each in (True, False))
    assert usual.text and not bare.text and usual.token_ids == bare.token_ids
    assert {entry.decoded_token for table in bare.logprobs for entry in table.values()} == {None}


def test_minus_one_logprobs_are_the_whole_vocabulary(llm, tiny_and_oracle):
    folder, oracle = tiny_and_oracle
    params = SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1)
    with pytest.raises(ValueError, match="max_logprobs=-1"):
        llm.generate([PROMPT], params)
    with LLM(folder, dtype="float32", max_logprobs=-1, max_model_len=64) as unlimited:
        (result,) = unlimited.generate([PROMPT], params)
    tables = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    logprobs = [[table[token].logprob for token in range(VOCABULARY)] for table in tables]
    expected = oracle(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=0)


def test_a_results_metrics_are_in_order(llm):
    began, began_wall = time.monotonic(), time.time()
    stats = llm.generate("a", SamplingParams(n=2, ignore_eos=True))[0].metrics
    assert began < stats.queued_ts <= stats.scheduled_ts < stats.first_token_ts
    assert stats.first_token_ts <= stats.last_token_ts < time.monotonic()
    assert began_wall <= stats.arrival_time <= time.time()
    assert stats.first_token_latency == stats.first_token_ts - stats.queued_ts
    assert stats.num_generation_tokens == 32
    with pytest.raises(ValueError, match="disable_log_stats=False"):
        llm.get_metrics()


def test_a_prompt_may_be_truncated(llm):
    def tokens(params=None, **tokenization):
        return llm.generate("abcde", params, tokenization_kwargs=tokenization)[0].prompt_token_ids

    assert tokens(truncate_prompt_tokens=2) == tokens(truncation=True, max_length=2) == [*b"de"]
    assert tokens(SamplingParams(truncate_prompt_tokens=3), truncation_side="right") == [*b"abc"]
    assert tokens(padding=False, truncation=False, max_length=2) == [*b"abcde"]
    with pytest.raises(ValueError, match="'padding'"):
        tokens(padding=True)


def test_salted_prompts_share_no_cache(llm):
    def cached(salt, **params):
        prompt = {"prompt": "salt" * 10, "cache_salt": salt, "mm_processor_kwargs": None}
        return llm.generate(prompt, SamplingParams(max_tokens=1, **params))[0].num_cached_tokens

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 32]
    assert cached("a", skip_reading_prefix_cache=True) == 0


def test_unsupported_parts_of_a_call_are_refused_by_name(llm):
    with pytest.raises(ValueError, match="prompt_embeds"):
        llm.generate({"prompt_embeds": torch.zeros(2, 48)})
    with pytest.raises(ValueError, match="mm_processor_kwargs"):
        llm.generate("a", mm_processor_kwargs={"max_pixels": 9})


def test_a_prompt_may_list_media_that_it_lacks(llm):
    prompt = {"prompt": "a", "multi_modal_data": {"image": [], "video": [], "audio": None}}
    assert reply(llm, prompt, seed=1) == reply(llm, "a", seed=1)


def test_a_callable_makes_the_progress_bar(llm):
    shown = io.StringIO()
    llm.generate(["a", "b"], use_tqdm=partial(tqdm, file=shown))
    assert "2/2" in shown.getvalue()


def test_a_chat_may_choose_its_content_format(llm):
    talk = [{"role": "user", "content": "hi"}]
    options = {"chat_template": "{{ messages[0].content is string }}", "use_tqdm": False}
    for form, prompt in (("string", "True"), ("openai", "False")):
        assert llm.chat(talk, chat_template_content_format=form, **options)[0].prompt == prompt


def test_enqueued_prompts_are_answered_together(llm):
    params = SamplingParams(seed=1)
    request_ids = llm.enqueue("a", params) + llm.enqueue(["b"], params)
    llm.sleep(level=0)
    try:
        with pytest.raises(ValueError, match=r"sleep|paused"):
            llm.wait_for_completion()
    finally:
        llm.wake_up()
    results = llm.wait_for_completion()
    assert [each.request_id for each in results] == request_ids
    assert [each.outputs for each in results] == [
        e.outputs for e in llm.generate(["a", "b"], params)
    ]
    assert llm.wait_for_completion() == []
