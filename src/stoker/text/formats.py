"""Lists the tool and reasoning formats, and what shows each of them in a chat template.

vLLM has a parser class for each format. Here a format is only data, under the name of vLLM's
parser. `format_types.py` says what the fields mean.
"""

from stoker.text.format_types import Channels, ReasoningFormat, ToolFormat
from stoker.text.notations import Notation

_JSON_CALL = '{"name": "{name}", "arguments": {arguments}}'
_QWEN3_CODER = ToolFormat(
    openers=("<tool_call>", "<function="),
    call_layout="<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    argument_layout="<parameter={key}>\n{value}\n</parameter>\n",
)
_GLM47 = ToolFormat(
    openers=("<tool_call>",),
    call_layout="<tool_call>{name}{arguments}</tool_call>",
    argument_layout="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    separator="",
    without_opener="by_name",
)
_GLM45 = ToolFormat(
    openers=("<tool_call>",),
    call_layout="<tool_call>{name}\n{arguments}</tool_call>",
    argument_layout="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
    without_opener="by_name",
)
_HERMES = ToolFormat(
    openers=("<tool_call>",),
    call_layout=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    without_opener="before_closer",
)
_LLAMA3_JSON = ToolFormat(
    openers=("<|python_tag|>",),
    call_layout='{"name": "{name}", "parameters": {arguments}}',
    separator="; ",
    bare_start="{",
)

_KEYWORD_ARGUMENTS = Notation(opening="(", closing=")", key_end="=", separator=", ")
_PYTHON_ARGUMENTS = _KEYWORD_ARGUMENTS._replace(python_words=True)
_PYTHONIC = ToolFormat(
    openers=("<|python_start|>", "<|python_tag|>"),
    call_layout="{name}{arguments}",
    notation=_PYTHON_ARGUMENTS,
    prefix="[",
    separator=", ",
    suffix="]",
    bare_start="[",
    other_closers=("<|python_end|>",),
)

_DEEPSEEK_V31 = ToolFormat(
    openers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    call_layout="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
    prefix="<｜tool▁calls▁begin｜>",
    separator="",
    suffix="<｜tool▁calls▁end｜>",
    tool_list_layout=(
        "\n\n## Tools\nThese tools are available:\n\n{tools}\n\n"
        "Write a call exactly like this, with JSON that fits the tool's parameters:\n{example}"
    ),
)


def _invokes(block: str, *, namespace: str = "", attributes: str = "") -> ToolFormat:
    """Returns the format whose calls are `invoke` elements inside one element named `block`."""
    invoke = f"{namespace}invoke"
    parameter = f"{namespace}parameter"
    return ToolFormat(
        openers=(f"<{namespace}{block}>", f"<{invoke} name="),
        call_layout=f'<{invoke} name="{{name}}">\n{{arguments}}</{invoke}>',
        argument_layout=f'<{parameter} name="{{key}}"{attributes}>{{value}}</{parameter}>\n',
        prefix=f"<{namespace}{block}>\n",
        suffix=f"\n</{namespace}{block}>",
    )


_DSML = {"namespace": "｜DSML｜", "attributes": ' string="{is_string}"'}
_ATEM = _invokes("function_calls", namespace="atem:")

_HARMONY = Channels(
    selector="<|channel|>",
    reasoning="analysis",
    answers=("final", "commentary"),
    end="<|end|>",
    turn_ends=("<|return|>", "<|call|>"),
    tool_prefix="functions.",
    type_tag="<|constrain|>",
)
_MUSE = Channels(
    selector=" to=", reasoning="self", answers=("user",), end="<|eom|>", turn_ends=("<|eot|>",)
)

# The values of --tool-call-parser.
TOOL_FORMATS = {
    "glm47": _GLM47,
    "glm45": _GLM45,
    "poolside_v1": _GLM47,
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_xml": _QWEN3_CODER,
    "step3p5": _QWEN3_CODER._replace(separator=""),
    "mimo": _QWEN3_CODER._replace(
        argument_layout="<parameter={key}>{value}</parameter>\n", separator=""
    ),
    "minimax_m2": _invokes("minimax:tool_call"),
    "hermes": _HERMES,
    "qwen3_json": _HERMES,
    "granite4": _HERMES,
    "granite": ToolFormat(
        openers=("<|tool_call|>", "<tool_call>"),
        call_layout=_JSON_CALL,
        prefix="<|tool_call|>[",
        separator=", ",
        suffix="]",
        bare_start="[",
        without_opener="at_end",
    ),
    "llama3_json": _LLAMA3_JSON,
    "llama4_json": _LLAMA3_JSON,
    "mistral": ToolFormat(
        openers=("[TOOL_CALLS]",),
        call_layout=_JSON_CALL,
        prefix="[TOOL_CALLS][",
        separator=", ",
        suffix="]",
        name_ends=("[CALL_ID]", "[ARGS]"),
        id_length=9,
        without_opener="at_end",
    ),
    "phi4_mini_json": ToolFormat(
        openers=("functools[",),
        call_layout=_JSON_CALL,
        prefix="functools[",
        separator=", ",
        suffix="]",
        # vLLM's template writes earlier calls as bare objects, which the model may imitate.
        bare_start="{",
        without_opener="at_end",
    ),
    "nemotron_json": ToolFormat(
        openers=("<TOOLCALL>",),
        call_layout=_JSON_CALL,
        prefix="<TOOLCALL>[",
        separator=", ",
        suffix="]</TOOLCALL>",
        without_opener="before_closer",
    ),
    "deepseek_v3": _DEEPSEEK_V31._replace(
        call_layout=(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
            "```json\n{arguments}\n```<｜tool▁call▁end｜>"
        ),
        separator="\n",
    ),
    "deepseek_v31": _DEEPSEEK_V31,
    "deepseek_v32": _invokes("function_calls", **_DSML),
    "deepseek_v4": _invokes("tool_calls", **_DSML),
    "kimi_k2": ToolFormat(
        openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        call_layout=(
            "<|tool_call_begin|>functions.{name}:{index}"
            "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        ),
        prefix="<|tool_calls_section_begin|>",
        separator="",
        suffix="<|tool_calls_section_end|>",
        id_layout="functions.{name}:{index}",
    ),
    "gemma4": ToolFormat(
        openers=("<|tool_call>",),
        call_layout="<|tool_call>call:{name}{arguments}<tool_call|>",
        notation=Notation(
            opening="{", closing="}", key_end=":", separator=",", raw_quote='<|"|>', sorts_keys=True
        ),
        separator="",
        without_opener="by_name",
        end_tokens=("<turn|>", "<|tool_response>"),
    ),
    "pythonic": _PYTHONIC,
    "llama4_pythonic": _PYTHONIC,
    "lfm2": ToolFormat(
        openers=("<|tool_call_start|>",),
        call_layout="{name}{arguments}",
        notation=_PYTHON_ARGUMENTS,
        prefix="<|tool_call_start|>[",
        separator=", ",
        suffix="]<|tool_call_end|>",
        without_opener="by_name",
    ),
    "olmo3": ToolFormat(
        openers=("<function_calls>",),
        call_layout="{name}{arguments}",
        notation=_KEYWORD_ARGUMENTS,
        prefix="<function_calls>",
        suffix="</function_calls>",
        without_opener="by_name",
        # Olmo 3 Think's template ignores `tools`, and denies having any without this field.
        tool_list_layout="{tools}",
        tool_list_field="functions",
    ),
    "openai": ToolFormat(
        openers=("<|channel|>commentary to=",),
        call_layout=(
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"
        ),
        separator="<|call|><|start|>assistant",
        other_closers=(_HARMONY.end, *_HARMONY.turn_ends),
        channels=_HARMONY,
        end_tokens=_HARMONY.turn_ends,
    ),
    "muse_glimmer": ToolFormat(
        openers=_ATEM.openers,
        call_layout=" to={name}<|message|>" + _ATEM.prefix + _ATEM.call_layout + _ATEM.suffix,
        argument_layout=_ATEM.argument_layout,
        separator="<|eom|><|start|>assistant",
        channels=_MUSE,
        end_tokens=_MUSE.turn_ends,
    ),
}

# One parser name can cover several markups. Each variant here replaces the named format when its
# key occurs in the chat template's source.
TOOL_FORMAT_VARIANTS = {
    "mistral": {
        "[ARGS]": TOOL_FORMATS["mistral"]._replace(
            call_layout="[TOOL_CALLS]{name}[ARGS]{arguments}",
            prefix="",
            separator="",
            suffix="",
            without_opener="by_name",
        ),
    },
    "poolside_v1": {"</arg_key>\\n": _GLM45},
    # Phi-4-mini's own template has these tags. `functools[` is what vLLM's template asks for.
    "phi4_mini_json": {
        "<|/tool|>": ToolFormat(
            openers=("<|tool_call|>",),
            call_layout=_JSON_CALL,
            prefix="<|tool_call|>[",
            separator=", ",
            suffix="]<|/tool_call|>",
            bare_start="[",
            without_opener="before_closer",
            tool_list_layout="<|tool|>{tools}<|/tool|>",
        ),
    },
}


def _reasoning_channel(channels: Channels) -> ReasoningFormat:
    return ReasoningFormat(
        start=channels.header(channels.reasoning),
        end=channels.end,
        padding="",
        closing=channels.end,
        channels=channels,
    )


_UNPADDED_THINK = ReasoningFormat(padding="", ends_at_call=True)
_PADDED_THINK = ReasoningFormat(ends_at_call=True)
_GRANITE_3_3_TEMPLATE = "between <response></response>"

# The values of --reasoning-parser.
REASONING_FORMATS = {
    "glm45": _UNPADDED_THINK,
    "glm47": _UNPADDED_THINK,
    "mimo": _UNPADDED_THINK,
    "kimi_k2": _UNPADDED_THINK,
    "qwen3": _PADDED_THINK,
    "step3p5": _PADDED_THINK,
    "nemotron_v3": _PADDED_THINK,
    "poolside_v1": _PADDED_THINK,
    "granite_thinking_parser": _PADDED_THINK,
    "minimax_m2": _PADDED_THINK,
    "minimax_m2_append_think": _PADDED_THINK,
    "deepseek_r1": ReasoningFormat(),
    "deepseek_v3": ReasoningFormat(),
    "deepseek_v4": ReasoningFormat(),
    "olmo3": ReasoningFormat(),
    "mistral": ReasoningFormat(
        start="[THINK]",
        end="[/THINK]",
        padding="",
        ends_at_call=True,
        closing="[/THINK]",
        is_content_part=True,
    ),
    "gemma4": ReasoningFormat(
        start="<|channel>",
        end="<channel|>",
        ends_at_call=True,
        closing="<channel|>",
        label="thought",
        may_reopen=True,
    ),
    "granite": ReasoningFormat(
        start="Here is my thought process:",
        end="Here is my response:",
        padding="\n ",
        closing="\n\nHere is my response:",
    ),
    "openai_gptoss": _reasoning_channel(_HARMONY)._replace(efforts=("low", "medium", "high")),
    "muse_glimmer": _reasoning_channel(_MUSE)._replace(
        effort_variable="reasoning_strength", efforts=("low", "medium", "high", "xhigh")
    ),
}
REASONING_FORMAT_VARIANTS = {
    "granite": {
        _GRANITE_3_3_TEMPLATE: ReasoningFormat(answer_start="<response>", answer_end="</response>"),
    },
}


def _all_of(*patterns: str) -> str:
    """Returns a regex that matches a text in which each of these occurs, in any order."""
    return "(?s)^" + "".join(f"(?=.*{pattern})" for pattern in patterns)


_HARMONY_TEMPLATE = _all_of(r"<\|channel\|>", r"<\|message\|>")
_LAGUNA_TEMPLATE = _all_of("<arg_key>", "<assistant>")

# `auto` chooses the first format whose regex occurs in the chat template's source.
TOOL_TEMPLATE_PATTERNS = {
    "openai": _HARMONY_TEMPLATE,
    "muse_glimmer": "<atem:invoke",
    "gemma4": r"<\|tool_call>",
    "deepseek_v32": _all_of("｜DSML｜", "function_calls>"),
    "deepseek_v4": _all_of("｜DSML｜", "tool_calls>"),
    "deepseek_v3": _all_of("<｜tool▁sep｜>", "```"),
    "deepseek_v31": "<｜tool▁sep｜>",
    "kimi_k2": r"<\|tool_calls_section_begin\|>",
    "minimax_m2": "<minimax:tool_call>",
    "poolside_v1": _LAGUNA_TEMPLATE,
    "glm45": r"</arg_key>(\n|\\n)<arg_value>",
    "glm47": "<arg_key>",
    "mimo": _all_of("<tool_call>", r"<parameter=\w+>\w"),
    "qwen3_coder": "<parameter=",
    "phi4_mini_json": r"<\|/tool\|>|functools\[",
    "granite": r"<\|tool_call\|>",
    "mistral": r"\[TOOL_CALLS\]",
    "granite4": _all_of(r"<\|start_of_role\|>", "<tool_call>"),
    "hermes": "<tool_call>",
    "nemotron_json": "<TOOLCALL>",
    "lfm2": r"<\|tool_(call|list)_start\|>|List of tools: \[",
    "olmo3": _all_of("<function_calls>", "<functions>"),
    "pythonic": r"\[func_name1\(",
    "llama3_json": _all_of("ipython", '"parameters": '),
}
REASONING_TEMPLATE_PATTERNS = {
    "openai_gptoss": _HARMONY_TEMPLATE,
    "muse_glimmer": "<atem:invoke",
    "gemma4": r"<\|channel>",
    "mistral": r"\[THINK\]",
    "granite": f"Here is my thought process:|{_GRANITE_3_3_TEMPLATE}",
    "deepseek_v3": _all_of("<｜Assistant｜>", r"\bthinking is defined", "</think>"),
    "kimi_k2": _all_of(r"<\|im_assistant\|>", "</think>"),
    "minimax_m2": _all_of("<minimax:tool_call>", "</think>"),
    "poolside_v1": _LAGUNA_TEMPLATE,
    "olmo3": _all_of("<function_calls>", "<functions>", "<think>"),
    "glm45": _all_of(r"\[gMASK\]", "</think>"),
    "qwen3": _all_of(r"<\|im_start\|>", "</think>"),
    "deepseek_r1": "</?think>",
}
