"""POST /v1/chat/completions and its batch form."""

from collections.abc import Iterator, Sequence

import msgspec

from stoker.api.dialects.openai.calls import CallWriter
from stoker.api.dialects.openai.endpoint import Endpoint
from stoker.api.generate.chat_request import prepare_chat
from stoker.api.generate.job import Reader, Update
from stoker.api.generate.logprobs import logprob_entries, span_list
from stoker.api.generate.sampling import check_fan_out, collect_prompts
from stoker.api.generate.schema import ChatRequest
from stoker.api.web.http import Json, convert
from stoker.api.web.lazy_json import id_list
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.engine.prepare.prompts import Prompt
from stoker.text.chat.turns import read_turn, turn_text


class Conversations(msgspec.Struct):
    messages: list[list[Json]]


class Chat(Endpoint[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _echoed: tuple[str, ...] = ()  # for each prompt

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._custom_tools: set[str] = set()  # their names
        self._writers: dict[Reader, CallWriter] = {}

    def prepare(self, fields: Json) -> list[Prompt]:
        self.body, prompt, shape = prepare_chat(self.service, fields)
        self.shapes.append(shape)
        for tool in fields.get("tools") or ():
            match tool:
                case {"type": "custom", "custom": {"name": str(name)}}:
                    self._custom_tools.add(name)
        if self.body.echo:  # in a chat, this repeats an assistant's turn that the reply continues
            last = read_turn(fields["messages"][-1])
            self._echoed += (turn_text(last) if last["role"] == "assistant" else "",)
        return [prompt]

    def opening(self, prompts: list[Prompt]) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        ids = id_list(prompts[0].tokens) if self.body.return_token_ids else None
        return [
            {
                "choices": [
                    {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                ],
                "prompt_token_ids": ids,
            }
            for index in range(prompts[0].params.n)
        ]

    def choice(self, update: Update) -> Json:
        content, calls = update.text, self._calls(update)
        if self._echoed and update.first:
            content = self._echoed[update.reader.number // update.choice.prompt.params.n] + content
        thought = "".join(piece.text for piece in update.pieces if piece.kind == "reasoning")
        message: Json = {"content": content if content or not (calls or thought) else None}
        if thought and self.body.include_reasoning:
            message |= {"reasoning": thought, "reasoning_content": thought}  # clients read either
        if calls:
            message["tool_calls"] = calls
        choice: Json = {"logprobs": None}
        if self.body.logprobs:
            as_ids = self.body.return_tokens_as_token_ids
            entries = span_list(
                update.choice,
                update.span,
                lambda part: logprob_entries(self.tokenizer, update.choice, part, as_ids),
            )
            choice["logprobs"] = {"content": entries}
        # As in vLLM and OpenAI's own API, a call of the one function named ends with `stop`.
        stated = self.body.tool_choice
        is_named = isinstance(stated, dict) and ("function" in stated or "custom" in stated)
        if update.ends_with_calls and not is_named:
            choice["finish_reason"] = "tool_calls"
        if self.body.stream:
            return {"delta": message} | choice
        return {"message": {"role": "assistant", "refusal": None} | message} | choice

    def extras(self, update: Update) -> Json:
        fields = self.prompt_fields(update)
        if self.body.stream:
            del fields["prompt_token_ids"]  # the opening chunk has them
        return fields

    def usage_details(self, readers: list[Reader]) -> Json:
        reasoning_tokens = sum(reader.reasoning_tokens for reader in readers)
        return {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}

    def _calls(self, update: Update) -> list[Json]:
        if update.reader not in self._writers:
            self._writers[update.reader] = CallWriter(self._custom_tools, update)
        calls = self._writers[update.reader].write(update)
        if not self.body.stream:
            return list(calls.values())
        return [{"index": index} | call for index, call in calls.items()]


class ChatBatch(Chat):
    def prepare(self, fields: Json) -> list[Prompt]:
        body, conversations = convert(fields, ChatRequest), convert(fields, Conversations).messages
        refused = {"stream": body.stream, "tools": fields.get("tools"), "n": (body.n or 1) > 1}
        for name, given in refused.items():
            if given:
                raise RequestError(f"{name} is not supported in a batch.", name)
        if not conversations:
            raise RequestError("messages must not be empty.", "messages")
        return collect_prompts(self._prompts(fields, conversations), "messages")

    def _prompts(self, fields: Json, conversations: Sequence[object]) -> Iterator[Prompt]:
        for messages in conversations:
            (prompt,) = super().prepare(fields | {"messages": messages})
            check_fan_out(len(conversations), prompt.params)
            yield prompt
