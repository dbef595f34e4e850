"""Random conversations from every dialect, through published templates and small strict ones.

A prompt must be the one that transformers makes, unless that fails or spoils the conversation.
"""

import os
import re
from pathlib import Path

import pytest
import transformers

from support.checkpoints.tiny import write_tokenizer
from support.files import outside_file
from support.http.bodies import MESSAGES
from support.marks import full
from support.text.conversations import DIALECTS, WORD, Talk, body, prompt_text, random_talk
from support.text.small_templates import SMALL
from support.text.templates import FOLDER_VARIABLE, PUBLISHED_TEMPLATES, template_of

# Each of llama.cpp's templates is tried, served or not, but for those for speech or translation.
LEFT_OUT = re.compile("(?i)-tts|-asr|translate")
PRINTED_PART = re.compile(r"""["']type["']: ["']text""")
INSTRUCTING = ("system", "developer")
SEEDS = [20, full(100)]  # Each seed makes a conversation in every dialect.


def published_templates():
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder:
        reason = f"{FOLDER_VARIABLE} does not name llama.cpp's folder models/templates"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    paths = sorted(Path(folder).glob("*.jinja"))
    assert paths, f"{FOLDER_VARIABLE} names a folder without templates"
    return [pytest.param(path, id=path.stem) for path in paths if not LEFT_OUT.search(path.name)]


def words(value):
    return WORD.findall(str(value))


class Comparison:
    """One template, in Stoker and in transformers."""

    def __init__(self, folder, source):
        write_tokenizer(folder)
        self.source, self.template = source, template_of(folder, source)
        self.oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.wants_parts = False
        question = [{"role": "user", "content": "w0x"}]
        self.wants_parts = "w0x" not in (self.in_transformers(Talk(question, [], None)) or "w0x")
        turns = [("user", "w0x"), ("assistant", "w1x"), ("system", "w2x"), ("user", "w3x")]
        late = [{"role": role, "content": content} for role, content in turns]
        shown = words(self.in_transformers(Talk(late, [], None)))
        self.moves_late_system = "w2x" in shown and shown != words(late)
        # Gemma 4's prints a system turn's parts as data only at the top. Stoker always joins them.
        listed = [{"role": "system", "content": [{"type": "text", "text": "."}]}, late[0]]
        self.prints_system_parts = PRINTED_PART.search(
            self.in_transformers(Talk(listed, [], None)) or ""
        )
        # Some templates leave out these two by design, and Stoker lets them.
        call = {"id": 9 * "a", "type": "function", "function": {"name": "f", "arguments": {}}}
        turns = [
            {"role": "system", "content": "w0x"},
            {"role": "user", "content": "."},
            {"role": "assistant", "content": "w1x", "tool_calls": [call]},
            {"role": "tool", "content": "w2x", "tool_call_id": call["id"]},
        ]
        functions = [{"name": "f", "description": ".", "parameters": {"properties": {}}}]
        shown = self.in_transformers(Talk(turns, functions, None)) or "w0x w1x"
        self.shows_system_after_result = "w0x" in shown
        answered = [*turns, {"role": "assistant", "content": "."}, turns[1]]
        shown_later = self.in_transformers(Talk(answered, functions, None)) or "w1x"
        self.shows_text_beside_calls = "w1x" in shown and "w1x" in shown_later
        self.puts_text_after_results = words(shown)[-2:] == ["w2x", "w1x"]

    def is_improved(self, talk):
        """Whether Stoker departs from transformers' prompt on purpose."""
        formats = self.template.formats
        calling = [message for message in talk.messages if "tool_calls" in message]
        has_thought = any("reasoning_content" in message for message in talk.messages)
        has_system_parts = any(
            message["role"] in INSTRUCTING and isinstance(message["content"], list)
            for message in talk.messages
        )
        return (
            (self.prints_system_parts and has_system_parts)
            or (formats.forced_tools.id_layout and calling)
            or (formats.forced_tools.tool_list_layout and talk.tools)
            or (formats.reasoning and formats.reasoning.is_content_part and has_thought)
            or (formats.reasoning and formats.reasoning.efforts and talk.effort)
            or (self.puts_text_after_results and any(message["content"] for message in calling))
        )

    def in_transformers(self, talk, *, continues=False):
        messages = []
        for message in talk.messages:
            if message["role"] == "developer" and not re.search("[\"']developer[\"']", self.source):
                message = message | {"role": "system"}
            if thought := message.get("reasoning_content"):
                message = message | {"reasoning": thought, "thinking": thought}
            if self.wants_parts and isinstance(text := message["content"], str):
                message = message | {"content": [{"type": "text", "text": text}]}
            messages.append(message)
        effort = {"reasoning_effort": talk.effort, "enable_thinking": True} if talk.effort else {}
        if effort and "enable_thinking" not in self.source:
            effort["thinking"] = True  # DeepSeek's and Granite's name for that switch
        try:
            return self.oracle.apply_chat_template(
                messages,
                tools=talk.tools or None,
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **effort,
            )
        except Exception:
            return None

    def needed_words(self, talk):
        needed = []
        for place, message in enumerate(talk.messages):
            is_system = all(m["role"] in INSTRUCTING for m in talk.messages[: place + 1])
            if "tool_calls" in message and not self.shows_text_beside_calls:
                needed += words(message["tool_calls"])
            elif self.shows_system_after_result or not is_system:
                needed += words(message)
        return needed

    def is_the_same(self, talk, dialect):
        """Fails if the prompt is refused, lacks a text, or differs without a reason."""
        got = prompt_text(self.template, dialect, body(talk, dialect))
        # Without a parser, the default `tool_choice` would get a 400.
        assert self.template.formats.tools or "tool" not in self.source
        missing = [word for word in self.needed_words(talk) if word not in got]
        assert not missing, talk
        assert not PRINTED_PART.search(got), talk
        continues = dialect == MESSAGES and talk.messages[-1]["role"] == "assistant"
        want = self.in_transformers(talk, continues=continues)
        if want is None or PRINTED_PART.search(want) or self.is_improved(talk):
            return False
        names = [c["function"]["name"] for m in talk.messages for c in m.get("tool_calls", ())]
        drops_a_call = any(want.count(name) < got.count(name) for name in names)
        drops_text = not set(words(got)) <= set(words(want))
        has_late_system = any(message["role"] in INSTRUCTING for message in talk.messages[1:])
        moves_text = self.moves_late_system and has_late_system
        may_round_effort = talk.effort and "reasoning_effort" in self.source
        # Stoker leaves out an empty instruction that the template does not show, and some
        # templates write the turn before it differently once that is the last.
        last = talk.messages[-1]
        ends_in_nothing = has_late_system and last["role"] in INSTRUCTING and not last["content"]
        if not (drops_a_call or drops_text or moves_text or may_round_effort or ends_in_nothing):
            assert got == want, talk
        return got == want


def check_template(folder, source, seeds):
    """Returns the share of prompts that are the same as in transformers."""
    comparison = Comparison(folder, source)
    same = [
        comparison.is_the_same(random_talk(seed, dialect), dialect)
        for seed in range(seeds)
        for dialect in DIALECTS
    ]
    return sum(same) / len(same)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", SMALL)
def test_small_templates_take_any_conversation(tmp_path, name, seeds):
    assert check_template(tmp_path, SMALL[name], seeds) > 0


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES)
def test_the_target_models_templates_take_any_conversation(tmp_path, name, seeds):
    source = outside_file(f"reference/configs/{name}.chat_template.jinja").read_text()
    assert check_template(tmp_path, source, seeds) > 0.4


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("path", published_templates())
def test_llama_cpps_templates_take_any_conversation(tmp_path, path, seeds):
    share = check_template(tmp_path, path.read_text(), seeds)
    # transformers renders nothing with FireFunction's, which wants variables of its own.
    assert share > 0 or "firefunction" in path.name
