"""Checks a pooling request's parameters and tokens against the model."""

from collections.abc import Sequence

from msgspec.structs import replace

from stoker.contract.errors import RequestError
from stoker.contract.params import SamplingParams, number
from stoker.contract.pooling import (
    EMBEDDING_TASKS,
    TOKEN_TASKS,
    PoolingModel,
    PoolingParams,
    PoolingSpec,
    PoolingTask,
)
from stoker.engine.prepare.prompts import Prompt, PromptChecker

DEFAULT_MAX_EMBED_LEN = 1 << 20  # tokens, under chunked processing
_NO_OUTPUT = SamplingParams(max_tokens=0)


class PoolingChecker:
    """Makes the `Prompt`s of pooling requests. Any thread may use it."""

    def __init__(
        self, model: PoolingModel | None, prompts: PromptChecker, max_model_len: int
    ) -> None:
        """`model` is None if the model generates, and then every request is refused."""
        self.max_model_len = max_model_len
        self._model = model
        self._prompts = prompts

    @property
    def model(self) -> PoolingModel:
        if self._model is None:
            raise RequestError(
                "This model generates text, and gives no embeddings or scores. To pool its hidden "
                "states instead, start it with --runner pooling.",
                "model",
            )
        return self._model

    def check_params(self, params: PoolingParams) -> PoolingSpec:
        """Fills in the defaults of the model and of `--pooler-config`, or raises `RequestError`."""
        model = self.model
        params = params.clone()
        task = params.task or model.task
        if task not in model.tasks:
            raise RequestError(
                f"This model does not support the task {task}, only {' and '.join(model.tasks)}. "
                f"{model.how_to_use}",
                "task",
            )
        use_activation = params.use_activation
        if use_activation is None:
            use_activation = model.use_activation
        needs_one_row = task not in TOKEN_TASKS and model.sequence_pooling == "LAST"
        step_tag_id, columns = self._step_options(task, params)
        return PoolingSpec(
            task=task,
            use_activation=bool(use_activation),
            dimensions=self._dimensions(task, params),
            step_tag_id=step_tag_id,
            returned_columns=columns,
            reads_prefix_cache=needs_one_row and not params.skip_reading_prefix_cache,
        )

    def max_tokens(self, spec: PoolingSpec) -> int:
        """Returns the length of the longest input, which may have to be checked in pieces."""
        config = self.model.config
        if spec.task != "embed":
            return self.max_model_len
        if config.enable_chunked_processing:
            return config.max_embed_len or max(DEFAULT_MAX_EMBED_LEN, self.max_model_len)
        return min(config.max_embed_len or self.max_model_len, self.max_model_len)

    def check(
        self,
        tokens: list[int],
        spec: PoolingSpec,
        *,
        text: str | None = None,
        token_type_ids: Sequence[int] = (),
        num_prefix_tokens: int = 0,
        priority: int = 0,
    ) -> Prompt:
        """Returns the prompt for one input, or raises `RequestError`.

        `token_type_ids` tell the two texts of a pair apart, and a model without types ignores them.
        `num_prefix_tokens` counts the leading tokens that came from one of the model's `prompts`.
        """
        model = self.model
        if not tokens:
            raise RequestError("The input has no tokens.", "input")
        if len(tokens) > (limit := min(self.max_tokens(spec), self.max_model_len)):
            raise RequestError(
                f"This model's maximum context length is {limit} tokens. However, your input has "
                f"{len(tokens)} tokens. Shorten it, or set truncate_prompt_tokens.",
                "input",
            )
        self._prompts.check_ids("input", tokens)
        if model.num_token_types > 1 and any(token_type_ids):
            spec = replace(spec, token_types=self._token_types(token_type_ids, len(tokens)))
        if num_prefix_tokens and not model.include_prompt:
            spec = replace(spec, first_pooled=min(num_prefix_tokens, len(tokens) - 1))
        if priority:
            priority = number("priority", priority, int, -(2**63), 2**63 - 1)
        return Prompt(tokens, text, _NO_OUTPUT, stop_tokens=[], priority=priority, pooling=spec)

    def _dimensions(self, task: PoolingTask, params: PoolingParams) -> int | None:
        if task not in EMBEDDING_TASKS:
            if params.dimensions is not None:
                raise RequestError(f"The task {task} takes no dimensions.", "dimensions")
            return None
        if params.dimensions is None:
            return self.model.config.dimensions
        if reason := self.model.why_not_dimensions(params.dimensions):
            raise RequestError(f"The embedding cannot be cut: {reason}.", "dimensions")
        return params.dimensions

    def _step_options(
        self, task: PoolingTask, params: PoolingParams
    ) -> tuple[int | None, tuple[int, ...]]:
        """Returns the token whose rows STEP pooling keeps, and the columns that it keeps."""
        model = self.model
        if task not in TOKEN_TASKS or model.token_pooling != "STEP":
            for name in ("step_tag_id", "returned_token_ids"):
                if getattr(params, name) is not None:
                    raise RequestError(f"{name} needs a task for each token, under STEP pooling.")
            return None, ()
        tag = model.config.step_tag_id if params.step_tag_id is None else params.step_tag_id
        columns = params.returned_token_ids or model.config.returned_token_ids or ()
        if len(columns) > model.width or not all(0 <= each < model.width for each in columns):
            raise RequestError(
                f"returned_token_ids must list up to {model.width} columns, from 0 to "
                f"{model.width - 1}.",
                "returned_token_ids",
            )
        return tag, tuple(columns)

    def _token_types(self, types: Sequence[int], num_tokens: int) -> bytes:
        highest = min(self.model.num_token_types, 256) - 1
        if len(types) != num_tokens or min(types) < 0 or max(types) > highest:
            raise RequestError(
                f"token_type_ids must hold a number from 0 to {highest} for each token.",
                "token_type_ids",
            )
        return bytes(types)
