"""Makes the prompts of single inputs, each of which is a text or a list of token ids."""

from collections.abc import Sequence

from stoker.contract.errors import RequestError, short_repr
from stoker.contract.params import token_ids
from stoker.contract.pooling import PoolingModel, PoolingSpec
from stoker.engine.engine import Engine
from stoker.engine.pooling.tokenizing import InputOptions, Tokenizing, item_name, refuse_empty
from stoker.engine.prepare.prompts import Prompt

Input = str | list[int]


def prepare_inputs(
    engine: Engine,
    inputs: Sequence[Input],
    spec: PoolingSpec,
    options: InputOptions,
    *,
    prefix: str = "",
    max_text_tokens: int = 0,
    param: str = "input",
) -> list[Prompt]:
    """Returns a prompt for each input, or raises a `RequestError` that names `param`.

    `prefix` goes before each text, and is one of the model's `prompts`. Truncation spares it and
    the special tokens. If `max_text_tokens` is not 0, a text is first cut to that many tokens.
    """
    refuse_empty(inputs, param)
    checker = engine.pooling_checker
    tokenizing = Tokenizing(engine, spec, options, param)
    opening, closing = engine.prompt_checker.windows.special_tokens
    if options.add_special_tokens is False:
        opening, closing = [], []
    (prefix_tokens,) = tokenizing.encode([prefix]) if prefix else [[]]
    texts = [each for each in inputs if isinstance(each, str)]
    encoded = tokenizing.encode(texts, prefix=prefix, may_cut=max_text_tokens > 0)

    def with_special_tokens(content: list[int], name: str) -> list[int]:
        num_special = len(opening) + len(closing)
        length = len(content)
        if max_text_tokens:
            length = min(length, len(prefix_tokens) + max_text_tokens)
        tokenizing.check_fits(num_special + length, name)
        length = min(length, tokenizing.limit - num_special)
        if length < len(content):
            spared = content[: max(0, min(length, len(prefix_tokens)))]
            content = spared + tokenizing.cut(content[len(spared) :], length - len(spared))
        # This cuts only under a limit that is too low even for the special tokens.
        return tokenizing.cut(opening + content + closing, tokenizing.limit)

    prompts = []
    for index, each in enumerate(inputs):
        name = item_name(param, index, len(inputs))
        num_prefix_tokens = 0
        if isinstance(each, str):
            tokens = with_special_tokens(next(encoded), name)
            if prefix:
                num_prefix_tokens = len(opening) + len(prefix_tokens)
        else:
            tokenizing.check_fits(len(each), name)
            tokens = _own_token_ids(engine, tokenizing.cut(each, tokenizing.limit), param)
        tokenizing.reserve(len(tokens))
        fits = len(tokens) <= checker.max_model_len  # Otherwise it is to be run in pieces.
        prompt = checker.check(
            tokens if fits else tokens[: checker.max_model_len],
            spec,
            num_prefix_tokens=num_prefix_tokens,
            priority=options.priority,
        )
        if not fits:
            engine.prompt_checker.check_ids(param, tokens)
            prompt = prompt._replace(tokens=tokens)
        prompts.append(prompt)
    return prompts


def prompt_prefix(model: PoolingModel, input_type: str | None = None) -> str:
    """Returns the model's prompt of this name, or its default one, which most models lack."""
    if input_type is None:
        return model.prompts.get(model.default_prompt_name or "", "")
    if input_type not in model.prompts:
        known = ", ".join(sorted(model.prompts))
        advice = f"It has only {known}." if known else "It has none, so leave input_type out."
        raise RequestError(
            f"This model has no prompt for the input_type {short_repr(input_type)}. {advice}",
            "input_type",
        )
    return model.prompts[input_type]


def _own_token_ids(engine: Engine, ids: list[int], param: str) -> list[int]:
    tokens = token_ids(param, ids)
    try:
        engine.prompt_checker.check_ids(param, tokens)
    except RequestError as error:
        raise RequestError(
            f"{error} Ids must come from this model's tokenizer. LangChain's OpenAIEmbeddings "
            "sends those of OpenAI's, unless it has check_embedding_ctx_length=False.",
            param,
        ) from None
    return tokens
