"""Each format is picked from its chat template, and reads back what that template writes."""

import json
import os
import re
from pathlib import Path

import pytest

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.text.format_selection import Formats
from stoker.text.formats import REASONING_FORMATS, TOOL_FORMATS
from stoker.text.loading import open_text
from stoker.text.replies.parser import ReplyShape
from stoker.tokenizer.tokenizer import Tokenizer
from support.checkpoints.editing import edit_json
from support.checkpoints.tiny import write_tokenizer
from support.files import downloaded
from support.text.format_templates import FORMAT_TEMPLATES, HARMONY
from support.text.parsing import CALLS, SCHEMA, TOOLS, parse, parsed
from support.text.templates import FOLDER_VARIABLE, template_of

OFFERED = [
    {"type": "function", "function": {"name": name, "description": "<é>", "parameters": schema}}
    for name, schema in (("edit", SCHEMA), ("now", {}))
]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Edit it."}]
THOUGHT = "Hm, 1 < 2."

# Each of llama.cpp's templates, its tool and reasoning parsers, and what ends a turn with calls.
REAL = {
    "openai-gpt-oss-120b": ("openai", "openai_gptoss", "<|call|>"),
    "muse-glimmer": ("muse_glimmer", "muse_glimmer", "<|eot|>"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4", "<|tool_response>"),
    "google-gemma-4-31B-it-interleaved": ("gemma4", "gemma4", "<turn|>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", "deepseek_r1", "<｜end▁of"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3", "<｜end▁of"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "deepseek_v3", "<｜end▁of"),
    "deepseek-ai-DeepSeek-V4": ("deepseek_v4", "deepseek_v3", "<｜end▁of"),
    "moonshotai-Kimi-K2": ("kimi_k2", "none", "<|im_end|>"),
    "Kimi-K2-Thinking": ("kimi_k2", "kimi_k2", "<|im_end|>"),
    "MiniMax-M2": ("minimax_m2", "minimax_m2", "[e~["),
    "LFM2-8B-A1B": ("lfm2", "none", "<|im_end|>"),
    "LFM2.5-8B-A1B": ("lfm2", "qwen3", "<|im_end|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral", "</s>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "granite", "<|end_of_text|>"),
    "ibm-granite-granite-4.0": ("granite4", "none", "<|end_of_text|>"),
    "NVIDIA-Nemotron-Nano-v2": ("nemotron_json", "deepseek_r1", "<SPECIAL_12>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen3_coder", "qwen3", "<|im_end|>"),
    "StepFun3.5-Flash": ("qwen3_coder", "qwen3", "<|im_end|>"),
    "poolside-Laguna-S-2.1": ("poolside_v1", "poolside_v1", "</assistant>"),
    "poolside-Laguna-XS.2": ("poolside_v1", "poolside_v1", "</assistant>"),
}


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def small(folder, name, **settings):
    return template_of(folder, FORMAT_TEMPLATES[name].source, **settings)


def real(folder, name):
    path = Path(os.environ.get(FOLDER_VARIABLE, folder)) / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"{FOLDER_VARIABLE} does not name llama.cpp's folder with {path.name}")
    return template_of(folder, path.read_text())


def calling(calls, text="", thought=THOUGHT, ids=None):
    tool_calls = [
        {"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}}
        for (name, arguments), call_id in zip(calls, ids or ["a", "b"], strict=False)
    ]
    return {"role": "assistant", "content": text, "reasoning": thought, "tool_calls": tool_calls}


def result(call_id, text="It worked."):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def parsers_of(template):
    return re.findall(r"(?:calls|reasoning) (\w+)", template.formats.summary)


def read_back(template, turn, turn_end):
    """Returns how the template writes this turn, and what the parser makes of that."""
    formats = template.formats
    options = {"tools": OFFERED, "variables": {"enable_thinking": True}}
    prompt = template.render(ASKED, **options).text
    whole = template.render([*ASKED, turn], add_generation_prompt=False, **options).text
    # Some templates open the reasoning in a prompt, but leave it out of an earlier turn.
    shared = prompt if whole.startswith(prompt) else prompt.rstrip().removesuffix("<think>")
    assert whole.startswith(shared)
    reply = whole.removeprefix(shared)
    reply = reply[: reply.rindex(turn_end) if formats.tools.channels else reply.index(turn_end)]
    phase = formats.reasoning.phase_after(shared) if formats.reasoning else "answer"
    shape = ReplyShape(formats.reasoning, phase, formats.tools, TOOLS)
    assert parse(shape, *reply) == parse(shape, reply)
    return reply, parsed(shape, reply)


@pytest.mark.parametrize("name", FORMAT_TEMPLATES)
def test_a_small_templates_own_rendering_parses_back(folder, name):
    _, tool_parser, reasoning_parser, turn_end = FORMAT_TEMPLATES[name]
    template = small(folder, name)
    assert parsers_of(template) == [tool_parser, reasoning_parser]
    thought = "" if reasoning_parser == "none" else THOUGHT
    _, reply = read_back(template, calling(CALLS, "On it."), turn_end)
    assert reply == (thought, "On it.", CALLS)


@pytest.mark.parametrize("name", REAL)
def test_a_real_templates_own_rendering_parses_back(folder, name):
    *parsers, turn_end = REAL[name]
    template = real(folder, name)
    assert parsers_of(template) == parsers
    for calls in (CALLS, CALLS[:1], CALLS[1:]):
        written, reply = read_back(template, calling(calls), turn_end)
        assert reply == (THOUGHT if THOUGHT in written else "", "", calls)


def test_smollm3_reasons_and_calls_in_qwens_markup(folder):
    source = downloaded("HuggingFaceTB/SmolLM3-3B", weights=False) / "chat_template.jinja"
    template = template_of(folder, source.read_text())
    assert parsers_of(template) == ["hermes", "qwen3"]
    assert read_back(template, calling(CALLS, "On it."), "<|im_end|>")[1] == ("", "On it.", CALLS)


def test_granite_3_3_reasons_when_asked_and_answers_without_its_tags(folder):
    model = downloaded("ibm-granite/granite-3.3-2b-instruct", weights=False)
    source = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    template = template_of(folder, source)
    assert "<think>" not in template.render(ASKED[1:]).text
    assert "<think>" not in template.render(ASKED[1:], effort="none").text
    prompt = template.render(ASKED[1:], effort="high").text
    assert "<think>" in prompt
    reasoning = template.formats.reasoning
    shape = ReplyShape(reasoning, reasoning.phase_after(prompt))
    assert parsed(shape, "<think>hm</think><response>Hi</response>") == ("hm", "Hi", [])


@pytest.mark.parametrize("name", FORMAT_TEMPLATES)
def test_every_special_token_of_a_reply_reaches_the_parser(folder, name):
    template = small(folder, name)
    written, _ = read_back(template, calling([("edit", {"text": "a"})]), FORMAT_TEMPLATES[name][3])
    tokens = re.findall(r"<[^<> =]+>|\[/?[A-Z_]+\]|｜DSML｜", written)
    assert tokens or name == "functools"
    assert [token for token in tokens if token not in template.formats.markup] == []


@pytest.mark.parametrize(
    "name, added, removed",
    [
        ("gpt-oss", ["<|call|>", "<|return|>"], ["<|end|>"]),
        ("muse", ["<|eot|>"], ["<|eom|>"]),
        ("gemma 4", ["<turn|>", "<|tool_response>"], []),
    ],
)
def test_a_format_brings_its_stop_tokens(tmp_path, name, added, removed):
    write_tokenizer(tmp_path, markers=added + removed)
    tokenizer = Tokenizer(tmp_path)
    stated = set(map(tokenizer.token_id, ["</s>", *removed]))
    for parser in ("auto", FORMAT_TEMPLATES[name].tool_parser):
        formats = Formats(Settings(model="", tool_call_parser=parser), FORMAT_TEMPLATES[name][0])
        assert set(map(tokenizer.piece, formats.end_tokens(tokenizer, stated))) == {"</s>", *added}


@pytest.mark.parametrize(
    "flags, source, has_tools",
    [
        ({"tool_call_parser": "openai"}, "", True),
        ({"reasoning_parser": "openai_gptoss"}, "", True),
        ({"reasoning_parser": "none"}, HARMONY, True),
        ({"tool_call_parser": "none"}, HARMONY, False),
    ],
)
def test_either_of_harmonys_parsers_brings_the_other(flags, source, has_tools):
    formats = Formats(Settings(model="", **flags), source)
    assert formats.reasoning == REASONING_FORMATS["openai_gptoss"]
    assert formats.forced_tools == TOOL_FORMATS["openai"]
    assert bool(formats.tools) == has_tools


@pytest.mark.parametrize("flags", [{"tool_call_parser": "hermes"}, {"reasoning_parser": "qwen3"}])
def test_a_parser_that_cannot_read_messages_is_refused_beside_one_that_does(flags):
    with pytest.raises(StartupError, match="cannot read the same reply"):
        Formats(Settings(model="", **flags), HARMONY)


@pytest.mark.parametrize(
    "name, effort, shown",
    [
        ("gpt-oss", "none", "[effort low]"),
        ("gpt-oss", "medium", "[effort medium]"),
        ("gpt-oss", "max", "[effort high]"),
        ("muse", "minimal", "[effort low]"),
        ("muse", "max", "[effort xhigh]"),
        ("deepseek v3.1", "low", "[thinking]"),
    ],
)
def test_an_effort_reaches_the_template_in_its_own_words(folder, name, effort, shown):
    assert shown in small(folder, name).render(ASKED, effort=effort).text


@pytest.mark.parametrize("parser", ["auto", "deepseek_r1", "none"])
@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_a_requests_switch_for_thinking_overrides_the_servers(folder, switch, parser):
    settings = {"default_chat_template_kwargs": {switch: True}, "reasoning_parser": parser}
    template = small(folder, "deepseek v3.1", **settings)
    assert "[thinking]" in template.render(ASKED).text
    assert "[thinking]" not in template.render(ASKED, effort="none").text
    assert "[thinking]" not in template.render(ASKED, variables={"enable_thinking": False}).text
    assert "[thinking]" in template.render(ASKED, effort="none", variables={"thinking": True}).text


@pytest.mark.parametrize(
    "ids, want",
    [
        (["x", "y", "z"], ["functions.edit:0", "functions.now:1", "functions.now:2"]),
        (["x", "x", "x"], ["functions.edit:0", "functions.now:1", "functions.now:2"]),
        (
            ["functions.edit:7", "y", "z"],
            ["functions.edit:7", "functions.now:1", "functions.now:2"],
        ),
    ],
)
def test_kimis_history_has_ids_in_its_own_form(folder, ids, want):
    first, second, third = ids
    talk = [*ASKED, calling(CALLS, ids=[first, second]), result(first), result(second)]
    talk += [calling(CALLS[1:], ids=[third]), result(third)]
    text = small(folder, "kimi").render(talk, tools=OFFERED).text
    assert re.findall(r"<\|tool_call_begin\|>([^<]*)", text) == want
    assert re.findall(r"\[tool (\S*)\]", text) == want


@pytest.mark.parametrize("name", ["deepseek r1", "deepseek v3.1", "phi-4-mini"])
@pytest.mark.parametrize("talk", [ASKED, ASKED[1:]], ids=["system", "no system"])
def test_tools_that_a_template_would_not_show_go_into_the_system_turn(folder, name, talk):
    template = small(folder, name)
    system, _, _ = template.render(talk, tools=OFFERED).text.partition("[user]")
    assert system.startswith("[system]" + ("Be brief." if talk is ASKED else ""))
    assert json.dumps([tool["function"] for tool in OFFERED], ensure_ascii=False) in system
    assert "edit" not in template.render(talk).text


@pytest.mark.parametrize("talk", [ASKED, ASKED[1:]], ids=["system", "no system"])
def test_olmo_3_think_gets_its_tools_in_the_field_that_it_reads(folder, talk):
    text = small(folder, "olmo 3 think").render(talk, tools=OFFERED).text
    functions = json.dumps([tool["function"] for tool in OFFERED], ensure_ascii=False)
    system = "Be brief." if talk is ASKED else ""
    assert text.startswith(f"<functions>{functions}</functions>[system]{system}[end]")


def test_gpt_oss_gets_each_call_of_a_turn_with_its_reasoning_and_text(folder):
    talk = [*ASKED, calling(CALLS, "On it."), result("b", "Noon."), result("a", "Edited.")]
    text = real(folder, "openai-gpt-oss-120b").render(talk, tools=OFFERED, effort="xhigh").text
    assert "Reasoning: high" in text
    assert f"<|channel|>analysis<|message|>{THOUGHT}\n\nOn it.<|end|>" in text
    order = re.findall(r"to=functions\.\w+|Noon|Edited", text)
    assert order == ["to=functions.edit", "Edited", "to=functions.now", "Noon"]


def test_gemmas_turn_stays_open_after_a_call_with_text(folder):
    talk = [*ASKED, calling(CALLS[1:], "On it."), result("a")]
    text = real(folder, "google-gemma-4-31B-it").render(talk, tools=OFFERED).text
    assert "On it.\n<channel|><|tool_call>" in text
    assert text.endswith("<tool_response|>")


def test_deepseek_v32_gets_a_template_since_it_publishes_none(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v32"}))
    _, _, template = open_text(ModelFiles.of(folder), Settings(model=""))
    assert parsers_of(template) == ["deepseek_v32", "deepseek_v3"]
    _, reply = read_back(template, calling(CALLS, "On it."), "<｜end▁of")
    assert reply == (THOUGHT, "On it.", CALLS)

    answered = {"role": "assistant", "content": "Done.", "reasoning": "Forgotten."}
    talk = [*ASKED, answered, ASKED[1], calling([("edit", {"count": 1})]), result("a")]
    assert template.render(talk, effort="high").text == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Edit it.<｜Assistant｜></think>Done."
        f"<｜end▁of▁sentence｜><｜User｜>Edit it.<｜Assistant｜><think>{THOUGHT}</think>\n\n"
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="edit">\n'
        '<｜DSML｜parameter name="count" string="false">1</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        "<function_results>\n<result>It worked.</result>\n</function_results>\n\n<think>"
    )
    assert template.render(ASKED).text.endswith("<｜Assistant｜></think>")
