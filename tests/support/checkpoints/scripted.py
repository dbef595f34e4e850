"""A real checkpoint that recites set replies, so that tests can drive the parsers over HTTP.

Each reply is a chain of tokens of its own, cut without regard to markers. A token's embedding
picks its successor, and a bias on a chain's first token picks the reply.
"""

import json

import tokenizers
import torch
import transformers

from support.checkpoints.editing import edit_json
from support.checkpoints.tiny import END, SIZES, write_tokenizer

TEMPLATE = """
{%- for tool in tools or [] %}<s>tool: {{ tool | tojson }}</s>{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('System first') }}{% endif -%}
  <s>{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- '' + m.content }}
  {%- for call in m.tool_calls or [] -%}
    <tool_call>{{ call.function | tojson }}</tool_call>
  {%- endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<s>assistant: {% endif %}
{%- if add_generation_prompt and enable_thinking is defined %}
  {{- '<think>' if enable_thinking else '<think></think>' }}
{%- endif %}"""


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


PATCH = 'line "one"\n\tline 🙂 two\\'
REPLIES = {
    "plain": "Just a few words, and no more.",
    "thought": "<think>\nLet me see. Yes.\n</think>\n\nIt is four.",
    "inside": "Already thinking here</think>Done now",
    "calls": "<think>Two tools.</think>Looking.\n"
    + call("weather", {"city": "Oslo", "days": 3})
    + "\n"
    + call("now", {}),
    "custom": call("patch", {"input": PATCH}),
    "namespaced": call("files__read", {"path": "a"}),
    "markup": "<think><img src=x onerror=alert(1)></think><script>alert(2)</script>"
    + call("weather", {"city": "<svg onload=alert(3)>"}),
    "shell": call("local_shell", {"command": ["ls"]}),
}


def _new_pieces(text, vocabulary):
    """Cuts a text into pieces that are no tokens yet."""
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((text, _),) = spell.pre_tokenize_str(text)
    pieces, piece = [], ""
    for char in text:
        piece += char
        if len(piece) >= 3 and piece not in vocabulary and piece not in pieces:
            pieces, piece = [*pieces, piece], ""
    while piece and (piece in vocabulary or piece in pieces):
        piece = pieces.pop() + piece
    return [*pieces, piece] if piece else pieces


def write_scripted(folder, replies=REPLIES, template=TEMPLATE, special=()):
    """Returns the request fields that choose each reply.

    A reply may be a list of texts, each of which may be one of the `special` tokens. A token has
    one successor, so all the replies together may hold it only once.
    """
    write_tokenizer(folder, markers=special)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    saved = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in saved["added_tokens"]}
    vocabulary = saved["model"]["vocab"] | added
    chains = {name: [] for name in replies}
    for name, reply in replies.items():
        for text in [reply] if isinstance(reply, str) else reply:
            pieces = [text] if text in special else _new_pieces(text, vocabulary)
            chains[name] += [vocabulary.setdefault(each, len(vocabulary)) for each in pieces]
    saved["model"]["vocab"] = vocabulary
    (folder / "tokenizer.json").write_text(json.dumps(saved))

    width = -(-(len(vocabulary) - END) // 32) * 32
    sizes = {"vocab_size": len(vocabulary), "hidden_size": width, "num_hidden_layers": 1}
    sizes["max_position_embeddings"] = 8192
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes))
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.zero_()
        model.model.norm.weight.fill_(width**-0.5)
        embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
        embeddings[: END + 1, 0] = 1
        head[END, 0] = 1  # after any other token, end as soon as that is allowed
        for chain in chains.values():
            for token, successor in zip(chain, [*chain[1:], END], strict=True):
                embeddings[token, token - END] = 1
                head[successor, token - END] = 60
    model.save_pretrained(folder)
    return {
        name: {"temperature": 0, "logit_bias": {str(chain[0]): 30}}
        for name, chain in chains.items()
    }
