"""POST /v1/completions."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.answer import PreparedRequest, answer
from stoker.api.dialects.openai.completion_logprobs import CompletionLogprobLists
from stoker.api.dialects.openai.writer import ReplyWriter
from stoker.api.generate.memory import PromptCollector
from stoker.api.generate.prompts import build_prompt, check_num_prompts, refuse_long_ids
from stoker.api.generate.reader import ChoiceUpdate
from stoker.api.generate.sampling import build_sampling_params
from stoker.api.generate.schema import CompletionRequest
from stoker.api.web.http import Json, convert, read_fields
from stoker.api.web.service import Service
from stoker.engine.prepare.prompts import Prompt
from stoker.tokenizer.detokenizer import Detokenizer
from stoker.tokenizer.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 16  # OpenAI's default for this route


async def create_completion(service: Service, request: Request) -> Response:
    return await answer(service, request, await read_fields(request), prepare_completion)


def prepare_completion(service: Service, fields: Json) -> PreparedRequest:
    engine = service.engine
    if "truncate_prompt_tokens" not in fields:
        refuse_long_ids(engine, fields.get("prompt"))
    body = convert(fields, CompletionRequest)
    adapter = service.check_model(body.model)
    if body.logprob_token_ids and body.logprobs is None:
        body.logprobs = 0
    params, grammar_field = build_sampling_params(
        engine, body, default_max_tokens=DEFAULT_MAX_TOKENS, logprobs=body.logprobs
    )
    if body.echo and body.logprobs is not None:  # The echoed tokens need logprobs too.
        params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)

    texts_or_ids = _split_prompts(body.prompt)
    check_num_prompts(len(texts_or_ids), params)
    collector = PromptCollector("prompt")
    for text_or_ids in texts_or_ids:
        prompt = build_prompt(engine, body, text_or_ids, params, grammar_field=grammar_field)
        collector.add(prompt._replace(adapter=adapter))
    prompts = collector.prompts
    body.prompt = ""  # This frees whatever truncation has dropped.

    echo_offsets = {}
    if body.echo:
        for index, prompt in enumerate(prompts):
            if prompt.text is None or body.logprobs is not None:
                text, echo_offsets[id(prompt.tokens)] = _text_and_offsets(engine.tokenizer, prompt)
                prompts[index] = prompt._replace(text=text)
    writer = CompletionWriter(service, body, echo_offsets=echo_offsets)
    return PreparedRequest(body=body, prompts=prompts, writer=writer)


def _split_prompts(field: str | list[Any]) -> list[Any]:
    """Returns the prompts in the `prompt` field, which has a text, ids, or a list of either."""
    if isinstance(field, list) and field and not isinstance(field[0], int):
        return field
    return [field]


def _text_and_offsets(tokenizer: Tokenizer, prompt: Prompt) -> tuple[str, Sequence[int]]:
    """Returns the prompt's text, decoded if it came as ids, and where each token begins in it."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    token_texts = [detokenizer.push(token) for token in prompt.tokens]
    text = "".join(token_texts) if prompt.text is None else prompt.text
    # Offsets are counted back from the end, since the tokens may have a BOS that the text lacks.
    lengths = [len(token_text) for token_text in token_texts]
    offsets = accumulate(lengths[:-1], initial=len(text) - sum(lengths))
    return text, array("i", (max(0, offset) for offset in offsets))


class CompletionWriter(ReplyWriter[CompletionRequest]):
    id_prefix = "cmpl"
    reply_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self,
        service: Service,
        body: CompletionRequest,
        *,
        echo_offsets: Mapping[int, Sequence[int]],
    ) -> None:
        """`echo_offsets` has the text offsets of each echoed prompt, by `id(prompt.tokens)`."""
        super().__init__(service, body)
        self._echo_offsets = echo_offsets

    def choice_fields(self, update: ChoiceUpdate) -> Json:
        prompt = update.choice.prompt
        echoed_text = (prompt.text or "") if self.body.echo else ""
        logprobs = None
        if self.body.logprobs is not None:
            lists_prompt = self.body.echo and update.is_first
            logprobs = CompletionLogprobLists(
                self.tokenizer,
                self.body,
                update,
                prompt_offsets=self._echo_offsets[id(prompt.tokens)] if lists_prompt else (),
                reply_offset=len(echoed_text),
            ).as_json()
        return {
            "text": echoed_text + update.text if update.is_first else update.text,
            "logprobs": logprobs,
            "prompt_token_ids": self.prompt_token_ids(update),
            "prompt_logprobs": self.prompt_logprobs(update),
        }
