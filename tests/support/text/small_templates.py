"""Small chat templates, each as strict or as forgetful as some published one."""

_TOOLS = "{% for tool in tools or [] %}[tool]{{ tool | tojson }}{% endfor %}"
_CALLS = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"


def _turns(checks="", turn="[{{ m.role }}]{{ '' + m.content }}" + _CALLS, before=_TOOLS):
    return before + "{% for m in messages %}" + checks + turn + "[end]{% endfor %}" + _PROMPT


def _refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Refused.') }}}}{{% endif %}}"


LENIENT = _turns()

# Like Llama 3's, it takes one call to a turn, and with tools it takes the first turn for a user's.
ONE_CALL = _turns(
    _refuse("m.tool_calls and m.tool_calls | length > 1"),
    "{% if tools and loop.index0 == (1 if messages[0].role == 'system' else 0) %}"
    "[user]{{ '' + m.content }}"
    "{% else %}[{{ m.role }}]{{ '' + m.content }}" + _CALLS + "{% endif %}",
)

# Like Mistral's, it wants questions and answers in turn, not counting calls and their results.
IN_TURN = _turns(
    _refuse("m.role == 'system' and not loop.first")
    + _refuse("m.role == 'tool' and m.tool_call_id | length != 9")
    + _refuse("m.role == 'assistant' and not (m.content or m.tool_calls)")
    + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + _refuse("(m.role == 'user') == state.asked")
    + "{% set state.asked = not state.asked %}{% endif %}",
    before="{% set state = namespace(asked=false) %}" + _TOOLS,
)

# Like Gemma 2's, it knows only questions and answers, strictly in turn.
TWO_ROLES = _turns(
    _refuse("m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "[{{ m.role }}]{{ '' + m.content }}",
    before="",
)

# Like Qwen3.5's, it wants a user's turn somewhere, and a system turn only at the top.
NEEDS_QUESTION = _turns(
    _refuse("m.role == 'system' and not loop.first"),
    before=_refuse("not messages | selectattr('role', 'eq', 'user') | list") + _TOOLS,
)

# Like Hermes', it loops over tools unasked, and needs each one's description and simple types.
SIGNATURES = _turns(
    before="{% for tool in tools %}{{ tool.function.name + ': ' + tool.function.description }}"
    "{% for name, schema in tool.function.parameters.properties.items() %}"
    "{{ ' ' + name + ' is ' + schema.type }}{% endfor %};{% endfor %}"
)

# Like DeepSeek R1's, it moves the last system turn to the top, and leaves out calls.
FORGETFUL = _turns(
    turn="{% if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ '' + m.content }}{% endif %}",
    before="{% for m in (messages | selectattr('role', 'eq', 'system') | list)[-1:] %}"
    "{{ '' + m.content }}{% endfor %}",
)

# Like SmolVLM's, it takes only lists of parts.
PARTS = _turns(
    turn="[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}" + _CALLS,
)

# Like Functionary's, it wants arguments as JSON text, and the name of a result's tool.
ARGUMENT_TEXT = _turns(
    turn="[{{ m.role + (' ' + m.name if m.role == 'tool' else '') }}]{{ '' + m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ '>' + call.function.name + call.function.arguments }}{% endfor %}"
)

# Like GLM-5.3's, it hides a deferred tool until a result refers to it.
DEFERRING = _turns(
    turn="[{{ m.role }}]{% if m.content is string %}{{ m.content }}"
    "{% elif m.content[0].type == 'tool_reference' %}"
    "{% for part in m.content %}{% for tool in tools if tool.function.name == part.name %}"
    "[found]{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}{% endfor %}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}" + _CALLS,
    before="{% for tool in tools or [] if not tool.function.defer_loading %}"
    "[tool]{{ tool.function.name }}{% endfor %}",
)

# Like K2 Horizon's, it wants reasoning in every answer.
THOUGHTFUL = _turns(_refuse("m.role == 'assistant' and m.reasoning_content is undefined"))

SMALL = {
    "thoughtful": THOUGHTFUL,
    "lenient": LENIENT,
    "one call": ONE_CALL,
    "in turn": IN_TURN,
    "two roles": TWO_ROLES,
    "needs a question": NEEDS_QUESTION,
    "signatures": SIGNATURES,
    "forgetful": FORGETFUL,
    "parts": PARTS,
    "argument text": ARGUMENT_TEXT,
    "deferring": DEFERRING,
}
