"""The common part of transformers' tokenizer interface, for an install without transformers."""

import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from stoker.contract.errors import ArgumentError, RequestError
from stoker.contract.model_files import read_templates
from stoker.text.chat.jinja import make_environment
from stoker.tokenizer.files import USUAL_TOKEN_NAMES, load_tokenizer, unnamed_special_tokens

_ADVICE = "needs transformers, which is not installed or cannot read this tokenizer"
_NO_LENGTH_LIMIT = int(1e30)  # transformers' own default


class BatchEncoding(dict[str, Any]):
    """Has `input_ids` and the like both as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class LightTokenizer:
    """Gives what transformers 5 gives. `eos_token`, `eos_token_id` and the like may be assigned."""

    is_fast = True

    def __init__(
        self,
        folder: Path,
        truncation_side: str = "left",
        padding_side: str | None = None,
        **others: Any,
    ) -> None:
        _refuse(others)
        backend, config, named_tokens = load_tokenizer(folder)
        templates = read_templates(folder, config)
        self._named_tokens: dict[str, str | None] = dict.fromkeys(USUAL_TOKEN_NAMES) | named_tokens
        self._lock = threading.Lock()  # truncation and padding are settings of the backend
        self.backend_tokenizer = backend
        self.name_or_path = str(folder)
        self.extra_special_tokens = unnamed_special_tokens(folder, config)
        self.chat_template = templates.get("default") if len(templates) <= 1 else templates
        self.model_max_length = int(config.get("model_max_length") or _NO_LENGTH_LIMIT)
        self.truncation_side = truncation_side
        self.padding_side = padding_side or config.get("padding_side", "right")

    def __getattr__(self, name: str) -> Any:
        named_tokens = vars(self).get("_named_tokens", {})
        if name.removesuffix("_id") not in named_tokens:
            raise AttributeError(f"The tokenizer's {name} {_ADVICE}.")
        token = named_tokens[name.removesuffix("_id")]
        return self.convert_tokens_to_ids(token) if token and name.endswith("_id") else token

    def __setattr__(self, name: str, value: Any) -> None:
        if name.removesuffix("_id") not in vars(self).get("_named_tokens", {}):
            super().__setattr__(name, value)
        elif name.endswith("_id") and value is not None:
            self._named_tokens[name.removesuffix("_id")] = self.convert_ids_to_tokens(value)
        else:
            self._named_tokens[name.removesuffix("_id")] = value

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    @property
    def vocab_size(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size(with_added_tokens=False))

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {name: token for name, token in self._named_tokens.items() if token}

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return list(self.convert_tokens_to_ids(self.all_special_tokens))

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        added = self.backend_tokenizer.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items()}

    def __call__(
        self,
        text: Any,
        text_pair: Any = None,
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_attention_mask: bool | None = None,
        return_token_type_ids: bool | None = None,
        return_offsets_mapping: bool = False,
        **others: Any,
    ) -> BatchEncoding:
        """Tokenises a text or a list of them."""
        _refuse(others)
        is_batch = not isinstance(text, str)
        inputs = list(text) if is_batch else [text]
        if text_pair is not None:
            inputs = list(zip(inputs, text_pair if is_batch else [text_pair], strict=True))
        with self._lock:
            self._set_lengths(padding, truncation, max_length)
            encodings = self.backend_tokenizer.encode_batch(
                inputs, add_special_tokens=add_special_tokens
            )
        wanted = {  # each key's attribute of an `Encoding`
            "input_ids": "ids",
            "token_type_ids": return_token_type_ids and "type_ids",
            "attention_mask": return_attention_mask is not False and "attention_mask",
            "offset_mapping": return_offsets_mapping and "offsets",
        }
        columns = {
            key: [getattr(encoding, attribute) for encoding in encodings]
            for key, attribute in wanted.items()
            if isinstance(attribute, str)
        }
        return BatchEncoding({key: rows if is_batch else rows[0] for key, rows in columns.items()})

    def encode(self, text: str, text_pair: str | None = None, **options: Any) -> list[int]:
        return list(self(text, text_pair, **options).input_ids)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        token_ids = self.encode(text, add_special_tokens=add_special_tokens)
        return list(self.convert_ids_to_tokens(token_ids))

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        options.pop("spaces_between_special_tokens", None)  # only slow tokenizers ever read it
        _refuse(options)
        listed = [token_ids] if isinstance(token_ids, Integral) else token_ids
        return str(self.backend_tokenizer.decode(list(map(int, listed)), skip_special_tokens))

    def batch_decode(
        self, sequences: Iterable[Any], skip_special_tokens: bool = False, **options: Any
    ) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens, **options) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        token_id = self.backend_tokenizer.token_to_id(tokens)
        unknown = self._named_tokens["unk_token"]
        return (
            self.backend_tokenizer.token_to_id(unknown)
            if token_id is None and unknown
            else token_id
        )

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, Integral):
            return self.backend_tokenizer.id_to_token(int(ids))
        skipped = set(self.all_special_ids) if skip_special_tokens else ()
        return [
            self.backend_tokenizer.id_to_token(int(each)) for each in ids if each not in skipped
        ]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return str(decoder.decode(tokens)) if decoder else " ".join(tokens)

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
        documents: list[dict[str, str]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: None = None,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """Renders a conversation or a list of them, with no turn rewritten."""
        _refuse(
            {
                "return_tensors": return_tensors,
                "A function as a tool": any(map(callable, tools or ())),
            }
        )
        if continue_final_message and add_generation_prompt:
            raise RequestError("continue_final_message needs add_generation_prompt to be false.")
        template = _compile(self.get_chat_template(chat_template, tools))
        context = self.special_tokens_map | variables
        context |= {"tools": tools, "documents": documents}
        context["add_generation_prompt"] = add_generation_prompt
        render = _render_unfinished if continue_final_message else _render
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        texts = [
            render(template, each, context)
            for each in (conversation if is_batch else [conversation])
        ]
        text = texts if is_batch else texts[0]
        if not tokenize:
            return text
        encoded = self(
            text,
            add_special_tokens=False,
            padding=padding,
            truncation=truncation,
            max_length=max_length,
        )
        return encoded if return_dict else encoded.input_ids

    def _set_lengths(
        self, padding: bool | str, truncation: bool | str | None, max_length: int | None
    ) -> None:
        backend: tokenizers.Tokenizer = self.backend_tokenizer
        limit = max_length or self.model_max_length
        has_limit = limit < _NO_LENGTH_LIMIT
        if truncation is None:
            truncation = max_length is not None and not padding
        backend.no_truncation()
        if truncation not in (False, "do_not_truncate") and has_limit:
            strategy = truncation if isinstance(truncation, str) else "longest_first"
            backend.enable_truncation(limit, strategy=strategy, direction=self.truncation_side)
        backend.no_padding()
        if padding not in (False, "do_not_pad"):
            if self.pad_token is None:
                raise RequestError("This tokenizer has no pad_token, so set one before padding.")
            backend.enable_padding(
                direction=self.padding_side,
                pad_id=self.pad_token_id,
                pad_token=self.pad_token,
                length=limit if padding == "max_length" and has_limit else None,
            )


def _refuse(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value:
            raise ArgumentError(f"{name} {_ADVICE}.", name)


@lru_cache(8)
def _compile(source: str) -> jinja2.Template:
    return make_environment().from_string(source)


def _render(template: jinja2.Template, messages: Sequence[Any], context: dict[str, Any]) -> str:
    return template.render(context | {"messages": messages})


def _render_unfinished(
    template: jinja2.Template, messages: Sequence[Any], context: dict[str, Any]
) -> str:
    """Cuts off what the template puts after the last message's text, found by a mark at its end."""
    *earlier, last = messages
    mark = uuid.uuid4().hex
    content = last["content"]
    if isinstance(content, str):
        marked: Any = f"{content}{mark} "
    else:
        marked = [*content[:-1], content[-1] | {"text": f"{content[-1]['text']}{mark} "}]
    text = _render(template, [*earlier, last | {"content": marked}], context)
    before, found, after = text.rpartition(mark)
    if not found:
        raise RequestError("The chat template drops the final message.")
    return before if after.startswith(" ") else before.rstrip()  # the template may trim the text
