"""POST /v1/chat/completions, and /v1/chat/completions/batch for several conversations at once."""

from collections.abc import Collection, Sequence
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.answer import PreparedRequest, answer
from stoker.api.dialects.openai.tool_calls import ToolCallWriter
from stoker.api.dialects.openai.writer import ReplyWriter
from stoker.api.generate.chat_request import prepare_chat
from stoker.api.generate.logprobs import logprob_entries, scored_token_list
from stoker.api.generate.memory import PromptCollector
from stoker.api.generate.prompts import check_num_prompts
from stoker.api.generate.reader import ChoiceReader, ChoiceUpdate
from stoker.api.generate.schema import ChatRequest
from stoker.api.web.http import Json, convert, read_fields
from stoker.api.web.lazy_json import id_list
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.engine.prepare.prompts import Prompt
from stoker.text.chat.turns import read_turn, turn_text


class Conversations(msgspec.Struct):
    messages: list[list[Json]]


async def create_chat_completion(service: Service, request: Request) -> Response:
    return await answer(service, request, await read_fields(request), prepare_chat_completion)


async def create_chat_batch(service: Service, request: Request) -> Response:
    return await answer(service, request, await read_fields(request), _prepare_chat_batch)


def prepare_chat_completion(service: Service, fields: Json) -> PreparedRequest:
    chat = prepare_chat(service, fields)
    writer = ChatWriter(
        service,
        chat.body,
        custom_tool_names=_custom_tool_names(fields.get("tools") or []),
        echoes=[_echoed_text(fields["messages"])] if chat.body.echo else [],
    )
    return PreparedRequest(
        body=chat.body, prompts=[chat.prompt], writer=writer, shapes=[chat.shape]
    )


def _prepare_chat_batch(service: Service, fields: Json) -> PreparedRequest:
    body = convert(fields, ChatRequest)
    conversations = convert(fields, Conversations).messages
    unsupported = {"stream": body.stream, "tools": fields.get("tools"), "n": (body.n or 1) > 1}
    for name, is_used in unsupported.items():
        if is_used:
            raise RequestError(f"{name} is not supported in a batch.", name)
    if not conversations:
        raise RequestError("messages must not be empty.", "messages")

    collector = PromptCollector("messages")
    shapes = []
    echoes = []
    for messages in conversations:
        chat = prepare_chat(service, fields | {"messages": messages})
        check_num_prompts(len(conversations), chat.prompt.params)
        collector.add(chat.prompt)
        shapes.append(chat.shape)
        if body.echo:
            echoes.append(_echoed_text(messages))
    # Every conversation has the same `chat.body`, in which `logprobs` has been worked out.
    writer = ChatWriter(service, chat.body, echoes=echoes)
    return PreparedRequest(body=chat.body, prompts=collector.prompts, writer=writer, shapes=shapes)


def _custom_tool_names(tools: list[Json]) -> set[str]:
    names = set()
    for tool in tools:
        match tool:
            case {"type": "custom", "custom": {"name": str(name)}}:
                names.add(name)
    return names


def _echoed_text(messages: list[Json]) -> str:
    """Returns what `echo` repeats in a chat: a last turn of the assistant's, if there is one."""
    last = read_turn(messages[-1])
    return turn_text(last) if last["role"] == "assistant" else ""


class ChatWriter(ReplyWriter[ChatRequest]):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        service: Service,
        body: ChatRequest,
        *,
        custom_tool_names: Collection[str] = (),
        echoes: Sequence[str] = (),
    ) -> None:
        """`echoes` has a text to begin each prompt's replies with, if the request has `echo`."""
        super().__init__(service, body)
        self._custom_tool_names = custom_tool_names
        self._echoes = echoes
        self._call_writers: dict[ChoiceReader, ToolCallWriter] = {}
        self._names_one_tool = isinstance(body.tool_choice, dict) and (
            "function" in body.tool_choice or "custom" in body.tool_choice
        )

    def opening_chunks(self, prompts: list[Prompt]) -> list[Json]:
        (prompt,) = prompts  # A batch cannot be streamed.
        delta = {"role": "assistant", "content": ""}
        token_ids = id_list(prompt.tokens) if self.body.return_token_ids else None
        chunks = []
        for index in range(prompt.params.n):
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            chunks.append({"choices": [choice], "prompt_token_ids": token_ids})
        return chunks

    def choice_fields(self, update: ChoiceUpdate) -> Json:
        message = self._message(update)
        fields: Json
        if self.body.stream:
            fields = {"delta": message}
        else:
            fields = {"message": {"role": "assistant", "refusal": None} | message}
        fields["logprobs"] = self._logprobs(update) if self.body.logprobs else None
        # As in vLLM and OpenAI's own API, a call that `tool_choice` names ends with `stop`.
        if update.ends_with_calls and not self._names_one_tool:
            fields["finish_reason"] = "tool_calls"
        return fields

    def top_level_fields(self, update: ChoiceUpdate) -> Json:
        fields = {}
        if not self.body.stream:  # A stream has the ids in its opening chunks.
            fields["prompt_token_ids"] = self.prompt_token_ids(update)
        fields["prompt_logprobs"] = self.prompt_logprobs(update)
        return fields

    def usage_details(self, readers: list[ChoiceReader]) -> Json:
        reasoning_tokens = sum(reader.num_reasoning_tokens for reader in readers)
        return {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}

    def _message(self, update: ChoiceUpdate) -> Json:
        """Returns the fields that a whole `message` and a `delta` share."""
        content = update.text
        if self._echoes and update.is_first:
            prompt_index = update.reader.index // update.choice.prompt.params.n
            content = self._echoes[prompt_index] + content
        tool_calls = self._tool_calls(update)
        reasoning = "".join(delta.text for delta in update.deltas if delta.kind == "reasoning")

        message: Json = {"content": content}
        if not content and (tool_calls or reasoning):
            message["content"] = None
        if reasoning and self.body.include_reasoning:  # Clients read one field or the other.
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        if tool_calls:
            message["tool_calls"] = tool_calls
        return message

    def _tool_calls(self, update: ChoiceUpdate) -> list[Json]:
        if update.reader not in self._call_writers:
            self._call_writers[update.reader] = ToolCallWriter(self._custom_tool_names, update)
        calls = self._call_writers[update.reader].write(update)
        if not self.body.stream:
            return list(calls.values())
        return [{"index": index} | call for index, call in calls.items()]

    def _logprobs(self, update: ChoiceUpdate) -> Json:
        as_ids = self.body.return_tokens_as_token_ids
        make_entries = partial(logprob_entries, self.tokenizer, update.choice, as_ids=as_ids)
        return {"content": scored_token_list(update.choice, update.span, make_entries)}
