"""POST /v1/chat/completions."""

from stoker.api.http import convert
from stoker.api.job import Job, Update
from stoker.api.openai.endpoint import Endpoint, Json, finite
from stoker.api.openai.schema import ChatRequest, Conversation
from stoker.contract.errors import RequestError
from stoker.contract.params import MAX_LOGPROBS, number
from stoker.engine.prompts import Prompt
from stoker.text.template import ChatTemplate, Rendered
from stoker.text.turns import read_turn, turn_text


def render(template: ChatTemplate, conversation: Conversation) -> Rendered:
    opens, continues = conversation.add_generation_prompt, conversation.continue_final_message
    variables: Json = {"documents": conversation.documents}
    if effort := conversation.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return template.render(
        conversation.messages,
        add_generation_prompt=not continues if opens is None else opens,
        continue_final_message=continues,
        tools=conversation.tools or None,
        variables=variables | conversation.chat_template_kwargs,
    )


class Chat(Endpoint[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def prepare(self, fields: Json) -> list[Prompt]:
        self.body = body = convert(fields, ChatRequest)
        self.service.check_model(body.model)
        conversation = convert(fields, Conversation)
        if body.tool_choice not in (("none",) if conversation.tools else (None, "none", "auto")):
            raise RequestError(
                'Tool calls are not supported; tool_choice must be "none".', "tool_choice"
            )
        if number("top_logprobs", body.top_logprobs, int, 0, MAX_LOGPROBS) and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = self.sampling_params(
            self.engine.sampling_defaults.get("max_tokens"),
            max_tokens=body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        text, photos = render(self.engine.template, conversation)
        # In a chat, `echo` repeats an assistant's turn that the reply continues.
        last = read_turn(conversation.messages[-1])
        self._echoed = turn_text(last) if body.echo and last["role"] == "assistant" else ""
        return [self.check(text, params, photos, add_special_tokens=False)]

    def opening(self, job: Job) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        ids = job.choices[0].prompt.tokens if self.body.return_token_ids else None
        return [
            {
                "choices": [
                    {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                ],
                "prompt_token_ids": ids,
            }
            for index in range(len(job.choices))
        ]

    def choice(self, update: Update) -> Json:
        content = self._echoed + update.text if update.first else update.text
        logprobs = self._logprobs(update) if self.body.logprobs else None
        if self.body.stream:
            return {"delta": {"content": content}, "logprobs": logprobs}
        message = {"role": "assistant", "content": content, "refusal": None}
        return {"message": message, "logprobs": logprobs}

    def extras(self, update: Update) -> Json:
        fields = self.prompt_fields(update)
        if self.body.stream:
            del fields["prompt_token_ids"]  # the opening chunk has them
        return fields

    def _logprobs(self, update: Update) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = list(self.tokenizer.token_bytes(token))
            return {"token": self.label(token), "logprob": finite(logprob), "bytes": data}

        pairs = zip(
            update.choice.tokens[update.span], update.choice.scores[update.span], strict=True
        )
        return {
            "content": [
                entry(token, score.logprob)
                | {"top_logprobs": [entry(*best) for best in score.best]}
                for token, score in pairs
            ]
        }
