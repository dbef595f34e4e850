"""What scripts need of transformers' tokenizer to write prompts, in an install without it."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any

import jinja2

from stoker.contract.errors import ArgumentError, RequestError
from stoker.contract.model_files import read_templates
from stoker.text.chat.jinja import cut_at_end_mark, make_environment
from stoker.tokenizer.files import USUAL_TOKEN_NAMES, load_tokenizer, unnamed_special_tokens

_ADVICE = "needs transformers, which is not installed or cannot read this tokenizer"
_TOKENIZER_OPTIONS = ("padding", "truncation", "max_length", "return_tensors")


class BatchEncoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class LightTokenizer:
    """Gives what transformers 5 gives. It does not pad, and takes no pairs of texts."""

    def __init__(self, folder: Path, truncation_side: str, **others: Any) -> None:
        _refuse(others)
        self._backend, config, named_tokens = load_tokenizer(folder)
        self._token_names = list(dict.fromkeys([*USUAL_TOKEN_NAMES, *named_tokens]))
        for name in self._token_names:  # `eos_token` and the like
            setattr(self, name, named_tokens.get(name))
        self._unnamed_tokens = unnamed_special_tokens(folder, config)
        templates = read_templates(folder, config)
        self.name_or_path = str(folder)
        self.chat_template = templates.get("default") if len(templates) <= 1 else templates
        self.truncation_side = truncation_side

    def __getattr__(self, name: str) -> Any:
        """Gives `eos_token_id` and the like."""
        token_name = name.removesuffix("_id")
        if token_name not in vars(self).get("_token_names", ()):
            raise AttributeError(f"The tokenizer's {name} {_ADVICE}.")
        token = getattr(self, token_name)
        return self._token_id(token) if token else None

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def vocab_size(self) -> int:
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {name: token for name in self._token_names if (token := getattr(self, name))}

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self._unnamed_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return list(map(self._token_id, self.all_special_tokens))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def __call__(self, text: Any, text_pair: Any = None, **options: Any) -> BatchEncoding:
        """Tokenises a text or a list of them, with the options of `encode`."""
        if isinstance(text, str):
            token_ids = self.encode(text, text_pair, **options)
            return BatchEncoding(input_ids=token_ids, attention_mask=[1] * len(token_ids))
        rows = [self.encode(each, text_pair, **options) for each in text]
        return BatchEncoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def encode(
        self,
        text: str,
        text_pair: str | None = None,
        *,
        add_special_tokens: bool = True,
        truncation: bool | None = None,
        max_length: int | None = None,
        **others: Any,
    ) -> list[int]:
        _refuse(others | {"text_pair": text_pair})
        _refuse({"truncation without max_length": truncation and max_length is None})
        encoding = self._backend.encode(text, add_special_tokens=False)
        if max_length is not None and truncation is not False:
            num_added = self._backend.num_special_tokens_to_add(False) if add_special_tokens else 0
            encoding.truncate(max(0, max_length - num_added), direction=self.truncation_side)
        return list(self._backend.post_process(encoding, None, add_special_tokens).ids)

    def tokenize(self, text: str) -> list[str]:
        return list(self._backend.encode(text, add_special_tokens=False).tokens)

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **others: Any) -> Any:
        """Returns a text, or a list of them for a list of lists."""
        _refuse(others)
        listed: list[Any] = [token_ids] if isinstance(token_ids, Integral) else list(token_ids)
        if listed and isinstance(listed[0], list | tuple):
            return self.batch_decode(listed, skip_special_tokens)
        return str(self._backend.decode(list(map(int, listed)), skip_special_tokens))

    def batch_decode(
        self, sequences: Iterable[Any], skip_special_tokens: bool = False, **others: Any
    ) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens, **others) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if isinstance(tokens, str):
            return self._token_id(tokens)
        return list(map(self._token_id, tokens))

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        if isinstance(ids, Integral):
            return self._backend.id_to_token(int(ids))
        return [self._backend.id_to_token(int(each)) for each in ids]

    def get_chat_template(self, chat_template: str | None = None, tools: Any = None) -> str:
        """Returns the template of that name, the one that is given, or else the model's own."""
        own = self.chat_template
        templates = own if isinstance(own, dict) else {"default": own}
        if chat_template is not None:
            return templates.get(chat_template) or chat_template
        source = (tools is not None and templates.get("tool_use")) or templates.get("default")
        if not source:
            raise RequestError("This tokenizer has no chat template, so pass chat_template.")
        return source

    def apply_chat_template(
        self,
        conversation: Any,
        tools: list[dict[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """Renders a conversation or a list of them, with no turn rewritten."""
        _refuse({"A function as a tool": any(map(callable, tools or ()))})
        if continue_final_message and add_generation_prompt:
            raise RequestError("continue_final_message needs add_generation_prompt to be false.")
        options = {name: variables.pop(name, None) for name in _TOKENIZER_OPTIONS}
        template = _compile(self.get_chat_template(chat_template, tools))
        context: dict[str, Any] = {"documents": None, **self.special_tokens_map, **variables}
        context |= {"tools": tools, "add_generation_prompt": add_generation_prompt}

        def render(messages: Sequence[Any]) -> str:
            if continue_final_message:
                return _render_unfinished(template, messages, context)
            return template.render(context, messages=messages)

        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        text = list(map(render, conversation)) if is_batch else render(conversation)
        if not tokenize:
            return text
        encoded = self(text, add_special_tokens=False, **options)
        return encoded if return_dict else encoded.input_ids

    def _token_id(self, token: str) -> Any:
        """A token that the vocabulary lacks has the id of `unk_token`, or else None."""
        token_id = self._backend.token_to_id(token)
        if token_id is None and self.unk_token:
            return self._backend.token_to_id(self.unk_token)
        return token_id


def _refuse(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value:
            raise ArgumentError(f"{name} {_ADVICE}.", name)


@lru_cache(8)
def _compile(source: str) -> jinja2.Template:
    return make_environment().from_string(source)


def _render_unfinished(
    template: jinja2.Template, messages: Sequence[Any], context: Mapping[str, Any]
) -> str:
    *earlier, last = messages
    _refuse({"Continuing a message of several parts": not isinstance(last["content"], str)})
    end_mark = uuid.uuid4().hex
    marked = last | {"content": f"{last['content']}{end_mark} "}
    text = template.render(context, messages=[*earlier, marked])
    if end_mark not in text:
        raise RequestError("The chat template drops the final message.")
    return cut_at_end_mark(text, end_mark)
