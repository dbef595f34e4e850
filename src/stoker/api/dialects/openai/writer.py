"""Writes the JSON that all replies with `choices` share, whether whole or in chunks."""

import base64
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from stoker.api.generate.logprobs import prompt_logprobs_list
from stoker.api.generate.reader import ChoiceReader, ChoiceUpdate
from stoker.api.generate.schema import GenerationRequest
from stoker.api.web.http import Json
from stoker.api.web.lazy_json import id_list
from stoker.api.web.service import Service
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.scores import ScoreList

Body = TypeVar("Body", bound=GenerationRequest)


class ReplyWriter(ABC, Generic[Body]):
    """Turns one request's updates into JSON. A subclass adds its own route's fields."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]  # the `object` field of a whole reply
    chunk_object: ClassVar[str]  # the `object` field of a chunk

    def __init__(self, service: Service, body: Body) -> None:
        self.body = body
        self.tokenizer = service.engine.tokenizer
        self._returns_routed_experts = service.engine.settings.enable_return_routed_experts
        self._prompt_logprobs: dict[ScoreList, Any] = {}

    @abstractmethod
    def choice_fields(self, update: ChoiceUpdate) -> Json:
        """Returns the route's own fields of one entry in `choices`."""

    def top_level_fields(self, update: ChoiceUpdate) -> Json:
        """Returns the fields beside `choices`, in a reply or chunk that begins with the update."""
        return {}

    def opening_chunks(self, prompts: list[Prompt]) -> list[Json]:
        """Returns the chunks that a stream sends before its first update."""
        return []

    def usage_details(self, readers: list[ChoiceReader]) -> Json:
        """Returns the route's own fields of `usage`, for the tokens that have been read."""
        return {}

    def envelope(self, request_id: str, model: str) -> Json:
        """Returns the fields that a reply and each of its chunks begin with."""
        return {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object if self.body.stream else self.reply_object,
            "created": int(time.time()),
            "model": model,
        }

    def write(self, updates: list[ChoiceUpdate]) -> Json:
        """Returns a reply or a chunk, without its envelope and usage."""
        content: Json = {"choices": [self._choice(update) for update in updates]}
        if updates:
            content |= self.top_level_fields(updates[0])
        return content

    def usage(self, readers: list[ChoiceReader]) -> Json:
        """Returns the usage so far. A prompt counts once, however many choices it has."""
        choices = [reader.choice for reader in readers]
        one_per_prompt = choices[:: choices[0].prompt.params.n]
        counts = usage_counts(
            prompt_tokens=sum(len(choice.prompt.tokens) for choice in one_per_prompt),
            completion_tokens=sum(len(choice.tokens) for choice in choices),
            cached_tokens=sum(choice.cached_tokens for choice in one_per_prompt),
        )
        return counts | self.usage_details(readers)

    def prompt_token_ids(self, update: ChoiceUpdate) -> Any:
        """Returns the prompt's ids if they were asked for and this is a choice's first update."""
        if not (self.body.return_token_ids and update.is_first):
            return None
        return id_list(update.choice.prompt.tokens)

    def prompt_logprobs(self, update: ChoiceUpdate) -> Any:
        """Returns the prompt's logprobs likewise. The choices of a prompt share one list."""
        if self.body.prompt_logprobs is None or not update.is_first:
            return None
        scores = update.choice.prompt_scores
        if scores not in self._prompt_logprobs:
            self._prompt_logprobs[scores] = prompt_logprobs_list(self.tokenizer, update.choice)
        return self._prompt_logprobs[scores]

    def _choice(self, update: ChoiceUpdate) -> Json:
        choice = update.choice
        fields = {
            "index": update.reader.index,
            "finish_reason": update.finish_reason,
            **self.choice_fields(update),
            "stop_reason": choice.stop_reason if update.finish_reason else None,
            "token_ids": choice.tokens[update.span] if self.body.return_token_ids else None,
        }
        if self._returns_routed_experts:
            experts = choice.routed_experts if update.finish_reason else None
            fields["routed_experts"] = experts and base64.b64encode(experts.to_npy()).decode()
        return fields


def usage_counts(*, prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
