"""A small chat template for each format, in the markup of the models that use it.

The markup is spelt out here and not taken from the formats, so that the two check each other.
"""

from typing import NamedTuple


class FormatTemplate(NamedTuple):
    source: str
    tool_parser: str
    reasoning_parser: str = "none"
    turn_end: str = "[end]"


_TOOLS = "{% for tool in tools or [] %}[tool]{{ tool | tojson }}{% endfor %}"
_TEXT_OR_JSON = "{{ value if value is string else value | tojson }}"
_JSON_CALL = "{{ f | tojson }}"
_ARGUMENTS = "{{ f.arguments | tojson }}"
_NEWLINE = "{{ '\\n' }}"  # Jinja would trim a plain one after a statement


def _each_argument(layout, separator=""):
    after = "{{ '' if loop.last else '" + separator + "' }}"
    return "{% for key, value in f.arguments.items() %}" + layout + after + "{% endfor %}"


def _calls(layout, *, before="", separator="", after=""):
    loop = "{% for call in m.tool_calls %}{% set f = call.function %}"
    between = "{{ '' if loop.last else '" + separator + "' }}{% endfor %}"
    return "{% if m.tool_calls %}" + before + loop + layout + between + after + "{% endif %}"


def _thought(start="<think>", end="</think>"):
    return "{% if m.reasoning %}" + start + "{{ m.reasoning }}" + end + "{% endif %}"


def _template(calls, *, thought="", start="[assistant]", top=_TOOLS):
    answer = start + thought + "{{ '' + m.content }}" + calls
    other = "[{{ m.role }}{{ ' ' ~ m.tool_call_id if m.tool_call_id }}]{{ '' + m.content }}"
    turn = "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}[end]"
    prompt = "{% if add_generation_prompt %}" + start + "{% endif %}"
    return top + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def _invoke(namespace="", attribute=""):
    parameter = f'<{namespace}parameter name="{{{{ key }}}}"{attribute}>'
    parameter += f"{_TEXT_OR_JSON}</{namespace}parameter>\n"
    start = f'<{namespace}invoke name="{{{{ f.name }}}}">\n'
    return f"{start}{_each_argument(parameter)}</{namespace}invoke>\n"


def _dsml(block):
    invoke = _invoke("｜DSML｜", ' string="{{ (value is string) | tojson }}"')
    return _calls(invoke, before=f"<｜DSML｜{block}>\n", after=f"</｜DSML｜{block}>")


def _deepseek(call):
    layout = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return _calls(layout, before="<｜tool▁calls▁begin｜>", after="<｜tool▁calls▁end｜>")


def _json_list(before, after=""):
    return _calls(_JSON_CALL, before=before + "[", separator=", ", after="]" + after)


_DEEPSEEK_START = "<｜Assistant｜>{{ '[thinking]' if thinking is defined and thinking }}"
_PYTHON_CALL = (
    "{{ f.name }}("
    + _each_argument("{{ key }}={{ value | tojson if value is string else value }}", ", ")
    + ")"
)
_GEMMA_VALUE = (
    "{% macro write(value) %}"
    '{% if value is string %}<|"|>{{ value }}<|"|>'
    "{% elif value is mapping %}{{ '{' }}{% for key, inner in value | dictsort %}"
    "{{ key }}:{{ write(inner) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif value is sequence %}[{% for item in value %}"
    "{{ write(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)


def _messages(*, thought, text, call, end, effort):
    """Returns a template in which a turn is a series of messages with headers."""
    start = "<|start|>assistant"
    answer = (
        _thought(start + thought, end)
        + ("{% if m.content %}" + start + text + "{{ '' + m.content }}" + end + "{% endif %}")
        + _calls(start + call + end)
    )
    other = "<|start|>{{ m.role }}<|message|>{{ '' + m.content }}" + end
    turn = "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}"
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    prompt = "{% if add_generation_prompt %}" + start + "{% endif %}"
    return "[effort {{ " + effort + " }}]" + _TOOLS + turns + prompt


HARMONY = _messages(
    thought="<|channel|>analysis<|message|>",
    text="<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>",
    call=" to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _ARGUMENTS,
    end="<|end|>",
    effort="reasoning_effort",
)
_MUSE = _messages(
    thought=" to=self<|message|>",
    text=" to=user<|message|>",
    call=" to={{ f.name }}<|message|><atem:function_calls>\n"
    + _invoke("atem:")
    + "</atem:function_calls>",
    end="<|eom|>",
    effort="reasoning_strength",
)
_GEMMA = _template(
    _calls("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>"),
    thought=_thought("<|channel>thought\n", "\n<channel|>"),
    top=_GEMMA_VALUE + _TOOLS,
)
_KIMI = _template(
    _calls(
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        + _ARGUMENTS
        + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    thought=_thought(),
    start="<|im_assistant|>",
)
_MISTRAL = (
    _TOOLS
    + "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}"
    + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS)
    + "[end]{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
_MIMO_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n"
    + _each_argument("<parameter={{ key }}>" + _TEXT_OR_JSON + "</parameter>\n")
    + "</function>\n</tool_call>"
)
_LAGUNA_CALL = (
    "<tool_call>{{ f.name }}"
    + _each_argument("<arg_key>{{ key }}</arg_key><arg_value>" + _TEXT_OR_JSON + "</arg_value>")
    + "</tool_call>"
)

FORMAT_TEMPLATES = {
    "gpt-oss": FormatTemplate(HARMONY, "openai", "openai_gptoss", "<|end|>"),
    "muse": FormatTemplate(_MUSE, "muse_glimmer", "muse_glimmer", "<|eom|>"),
    "gemma 4": FormatTemplate(_GEMMA, "gemma4", "gemma4"),
    "kimi": FormatTemplate(_KIMI, "kimi_k2", "kimi_k2"),
    "mistral": FormatTemplate(_MISTRAL, "mistral", "mistral"),
    "deepseek r1": FormatTemplate(
        _template(
            _deepseek("function<｜tool▁sep｜>{{ f.name }}\n```json\n" + _ARGUMENTS + "\n```"),
            thought=_thought(),
            top="",
        ),
        "deepseek_v3",
        "deepseek_r1",
    ),
    "deepseek v3.1": FormatTemplate(
        _template(
            _deepseek("{{ f.name }}<｜tool▁sep｜>" + _ARGUMENTS),
            thought=_thought(),
            start=_DEEPSEEK_START,
            top="",
        ),
        "deepseek_v31",
        "deepseek_v3",
    ),
    "deepseek v3.2": FormatTemplate(
        _template(_dsml("function_calls"), thought=_thought(), start=_DEEPSEEK_START),
        "deepseek_v32",
        "deepseek_v3",
    ),
    "deepseek v4": FormatTemplate(_template(_dsml("tool_calls")), "deepseek_v4"),
    "minimax": FormatTemplate(
        _template(
            _calls(
                _invoke(), before=_NEWLINE + "<minimax:tool_call>\n", after="</minimax:tool_call>"
            ),
            thought=_thought("<think>\n", "\n</think>\n\n"),
        ),
        "minimax_m2",
        "minimax_m2",
    ),
    "mimo": FormatTemplate(
        _template(
            _calls(_MIMO_CALL),
            thought=_thought(),
            start="<|im_start|>",
            top=_TOOLS + "As in <parameter=key>value</parameter>.",
        ),
        "mimo",
        "qwen3",
    ),
    "laguna": FormatTemplate(
        _template(_calls(_LAGUNA_CALL), thought=_thought(), start="<assistant>"),
        "poolside_v1",
        "poolside_v1",
    ),
    "lfm2": FormatTemplate(
        _template(
            _calls(
                _PYTHON_CALL,
                before="<|tool_call_start|>[",
                separator=", ",
                after="]<|tool_call_end|>",
            )
        ),
        "lfm2",
    ),
    "pythonic": FormatTemplate(
        _template(
            _calls(_PYTHON_CALL, before="<|python_start|>[", separator=", ", after="]"),
            top=_TOOLS + "As in [func_name1(key=1)].",
        ),
        "pythonic",
    ),
    "olmo 3": FormatTemplate(
        _template(
            _calls(
                "{{ f.name }}(" + _each_argument("{{ key }}={{ value | tojson }}", ", ") + ")",
                before="<function_calls>",
                separator="\\n",
                after="</function_calls>",
            ),
            thought=_thought(),
            top="<functions>" + _TOOLS,
        ),
        "olmo3",
        "olmo3",
    ),
    # Like the real ones, these two read tools from a field of the system turn, and show no calls.
    "olmo 3 think": FormatTemplate(
        _template(
            "{{ '<function_calls>' + m.function_calls if m.function_calls }}",
            thought=_thought(),
            top="<functions>{{ messages[0].functions }}</functions>",
        ),
        "olmo3",
        "olmo3",
    ),
    "phi-4-mini": FormatTemplate(
        _template("", top="{{ '<|/tool|>' if messages[0].tools }}"), "phi4_mini_json"
    ),
    "functools": FormatTemplate(_template(_json_list("functools")), "phi4_mini_json"),
    "nemotron": FormatTemplate(_template(_json_list("<TOOLCALL>", "</TOOLCALL>")), "nemotron_json"),
    "granite 3.2": FormatTemplate(
        _template(
            _json_list("<|tool_call|>"),
            thought=_thought("Here is my thought process: ", "\n\nHere is my response: "),
        ),
        "granite",
        "granite",
    ),
    "granite 4": FormatTemplate(
        _template(_calls(f"<tool_call>\n{_JSON_CALL}\n</tool_call>"), start="<|start_of_role|>"),
        "granite4",
    ),
}
