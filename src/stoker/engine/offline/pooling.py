"""The methods of `LLM` and `AsyncLLM` for embeddings, scores and classes."""

from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from itertools import groupby, zip_longest
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from stoker.contract.errors import ArgumentError, RequestError, short_repr
from stoker.contract.params import token_ids
from stoker.contract.pooling import Pooled, PoolingParams, PoolingTask
from stoker.engine.engine import Engine
from stoker.engine.offline.adapters import LoRARequests, with_adapters
from stoker.engine.offline.arguments import (
    as_prompt_list,
    known_arguments_only,
    prompt_images,
    read_tokenization,
    refuse_unless_empty,
    text_or_token_ids,
)
from stoker.engine.offline.client import Client
from stoker.engine.offline.waiting import UseTqdm, until_finished
from stoker.engine.pooling.inputs import Input, prepare_inputs, prompt_prefix
from stoker.engine.pooling.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from stoker.engine.pooling.results import list_of_values, results_of
from stoker.engine.pooling.scoring import ScoreOptions, compute_scores, prepare_scores, score_texts
from stoker.engine.pooling.tokenizing import InputOptions
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.request_state import RequestState
from stoker.system.arrays import float_tensor

ManyParams = PoolingParams | Sequence[PoolingParams] | None  # for all prompts, or for each
Result = TypeVar("Result", bound=PoolingRequestOutput[Any])


class PoolingMethods(Client):
    """A prompt is a string, a list of token ids, or a dict of `prompt` or `prompt_token_ids`.

    An input that is too long is refused, unless `tokenization_kwargs` has `truncate_prompt_tokens`.
    Older versions of vLLM took that as an argument of its own, which works too.
    """

    @known_arguments_only
    def encode(
        self,
        prompts: Any,
        pooling_params: ManyParams = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        pooling_task: PoolingTask | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
        media_io_kwargs: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Returns each prompt's vector, or its row for each token, as `.outputs.data`.

        `pooling_task` is one that the model supports, and by default the model's own.
        """
        refuse_unless_empty(
            media_io_kwargs=media_io_kwargs, mm_processor_kwargs=mm_processor_kwargs
        )
        options = input_options(tokenization_kwargs, truncate_prompt_tokens)
        run = _Run(use_tqdm, lora_request, cache_salt)
        states = self._run(_pool, prompts, pooling_params, pooling_task, options, run)
        return pooling_outputs(states)

    @known_arguments_only
    def embed(
        self,
        prompts: Any,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: ManyParams = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
        media_io_kwargs: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[PoolingRequestOutput[Any]]:
        """Returns an `EmbeddingRequestOutput` for each prompt, with `.outputs.embedding`.

        For a model whose task is `token_embed`, it returns what `encode` does.
        """
        refuse_unless_empty(
            media_io_kwargs=media_io_kwargs, mm_processor_kwargs=mm_processor_kwargs
        )
        options = input_options(tokenization_kwargs, truncate_prompt_tokens)
        run = _Run(use_tqdm, lora_request, cache_salt)
        if self._engine.pooling_checker.model.task == "token_embed":
            states = self._run(_pool, prompts, pooling_params, "token_embed", options, run)
            return pooling_outputs(states)
        states = self._run(_pool, prompts, pooling_params, "embed", options, run)
        return _outputs(
            EmbeddingRequestOutput, states, lambda each: EmbeddingOutput(list_of_values(each))
        )

    @known_arguments_only
    def classify(
        self,
        prompts: Any,
        *,
        pooling_params: ManyParams = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
        media_io_kwargs: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[ClassificationRequestOutput]:
        """Returns the probability of each class for each prompt, as `.outputs.probs`."""
        refuse_unless_empty(
            media_io_kwargs=media_io_kwargs, mm_processor_kwargs=mm_processor_kwargs
        )
        options = input_options(tokenization_kwargs, truncate_prompt_tokens)
        run = _Run(use_tqdm, lora_request, cache_salt)
        states = self._run(_pool, prompts, pooling_params, "classify", options, run)
        return _outputs(
            ClassificationRequestOutput,
            states,
            lambda each: ClassificationOutput(list_of_values(each)),
        )

    @known_arguments_only
    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string"] = "auto",
        cache_salt: str | None = None,
        media_io_kwargs: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[ScoringRequestOutput]:
        """Returns `.outputs.score` for each document in `data_2`.

        `data_1` is one query for all of them, or one for each. `chat_template` is a score template.
        `pooling_params.extra_kwargs` may hold `chat_template_kwargs`, such as an `instruction`, and
        `max_tokens_per_query` and `max_tokens_per_doc`.
        """
        refuse_unless_empty(
            media_io_kwargs=media_io_kwargs, mm_processor_kwargs=mm_processor_kwargs
        )
        (params,) = _params_for_each(pooling_params, 1)
        scoring = _score_options(params.extra_kwargs, chat_template)
        return self._run(
            _score,
            score_texts(data_1, "data_1"),
            score_texts(data_2, "data_2"),
            params,
            input_options(tokenization_kwargs, truncate_prompt_tokens),
            scoring,
            _Run(use_tqdm, lora_request, cache_salt),
        )


class AsyncPoolingMethods(Client):
    @known_arguments_only
    async def encode(
        self,
        prompt: Any,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequests = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput]]:
        """Yields the prompt's one result, or none if `abort(request_id)` comes first."""
        options = input_options(tokenization_kwargs)._replace(priority=priority)
        run = _Run(False, lora_request, None, lambda states: self._track(request_id, states))
        states = await self._run_async(_pool, [prompt], pooling_params, None, options, run)
        if states[0].finish_reason != "abort":
            (output,) = pooling_outputs(states)
            output.request_id = request_id
            yield output


class _Run(NamedTuple):
    """The arguments that say how prepared prompts are run."""

    use_tqdm: UseTqdm
    lora_request: LoRARequests
    cache_salt: str | None
    on_submit: Callable[[list[RequestState]], None] = lambda states: None

    async def finish(
        self, engine: Engine, prompts: list[Prompt], own_salts: Sequence[str] = ()
    ) -> list[RequestState]:
        """`own_salts` has each prompt's own `cache_salt`, which wins unless it is empty."""
        prompts = await with_adapters(engine, prompts, self.lora_request)
        salted = zip_longest(prompts, own_salts)
        shared_salt = str(self.cache_salt or "")
        states: list[RequestState] = []
        try:
            for salt, alike in groupby(salted, key=lambda pair: pair[1] or shared_salt):
                states += engine.submit([prompt for prompt, _ in alike], lambda: None, salt)
            self.on_submit(states)
            await until_finished(engine, states, self.use_tqdm, "Pooling")
        finally:
            engine.abort(states)
        return states


def input_options(tokenization_kwargs: Any, truncate_to: int | None = None) -> InputOptions:
    """Reads `tokenization_kwargs`. Unlike generation, pooling keeps a text's start by default."""
    read = read_tokenization(tokenization_kwargs)
    given = tokenization_kwargs or {}
    return InputOptions(
        add_special_tokens=given.get("add_special_tokens"),
        truncate_to=truncate_to if read.truncate_to is None else read.truncate_to,
        truncation_side=given.get("truncation_side"),
    )


def pooling_prompts(
    engine: Engine,
    prompts: Sequence[Any],
    pooling_params: ManyParams,
    options: InputOptions,
    task: PoolingTask | None = None,
) -> list[Prompt]:
    """Returns what `Engine.submit` takes for each of a Python caller's prompts."""
    checker = engine.pooling_checker
    prefix = prompt_prefix(checker.model)

    def prepare(alike: Sequence[Any], params: PoolingParams, name: str) -> list[Prompt]:
        if task and params.task not in (None, task):
            raise RequestError(f"pooling_params has the task {params.task}, but this is {task}.")
        spec = checker.check_params(replace(params, task=task or params.task))
        sources = list(map(_input_of, alike))
        return prepare_inputs(engine, sources, spec, options, prefix=prefix, param=name)

    each_params = _params_for_each(pooling_params, len(prompts))
    if prompts and all(params == each_params[0] for params in each_params):
        return prepare(prompts, each_params[0], "prompts")  # Their texts are tokenised together.
    prepared = []
    for index, (prompt, params) in enumerate(zip(prompts, each_params, strict=True)):
        prepared += prepare([prompt], params, f"prompts[{index}]")
    return prepared


def pooling_outputs(states: list[RequestState]) -> list[PoolingRequestOutput[PoolingOutput]]:
    """Returns the result of each finished request, or raises the error of one that failed."""
    return _outputs(
        PoolingRequestOutput,
        states,
        lambda each: PoolingOutput(float_tensor(each.data, each.shape)),
    )


def cache_salt_of(prompt: Any) -> str:
    return str(prompt.get("cache_salt") or "") if isinstance(prompt, Mapping) else ""


async def _pool(
    engine: Engine,
    prompts: Any,
    pooling_params: ManyParams,
    task: PoolingTask | None,
    options: InputOptions,
    run: _Run,
) -> list[RequestState]:
    import asyncio  # importing it at the top would delay the start of the workers

    prompts = as_prompt_list(prompts)
    prepared = await asyncio.to_thread(
        pooling_prompts, engine, prompts, pooling_params, options, task
    )
    return await run.finish(engine, prepared, list(map(cache_salt_of, prompts)))


async def _score(
    engine: Engine,
    queries: list[str],
    documents: list[str],
    params: PoolingParams,
    options: InputOptions,
    scoring: ScoreOptions,
    run: _Run,
) -> list[ScoringRequestOutput]:
    import asyncio

    job = await asyncio.to_thread(
        prepare_scores, engine, queries, documents, params, options, scoring
    )
    states = await run.finish(engine, job.prompts)
    scores = await compute_scores(engine, job, results_of(states))
    # As in vLLM, an embedder's two inputs are shown with a padding token between them.
    pad_id = engine.tokenizer.token_id(engine.tokenizer.named_tokens.get("pad_token", ""))
    padding = [] if pad_id is None else [pad_id]
    outputs = []
    for indexes, score in zip(job.parts(), scores, strict=True):
        parts = [states[index] for index in indexes]
        tokens = parts[0].prompt.tokens
        outputs.append(
            ScoringRequestOutput(
                request_id="_".join(str(part.request.id) for part in parts),
                outputs=ScoringOutput(score),
                prompt_token_ids=tokens + padding + parts[1].prompt.tokens if parts[1:] else tokens,
                num_cached_tokens=sum(part.cached_tokens for part in parts),
                finished=True,
            )
        )
    return outputs


def _outputs(
    result_type: type[Result], states: list[RequestState], make_output: Callable[[Pooled], Any]
) -> list[Result]:
    return [
        result_type(
            request_id=str(state.request.id),
            outputs=make_output(result),
            prompt_token_ids=state.prompt.tokens,
            num_cached_tokens=state.cached_tokens,
            finished=True,
        )
        for state, result in zip(states, results_of(states), strict=True)
    ]


def _score_options(extra_kwargs: Any, template: str | None) -> ScoreOptions:
    extra = _as_dict("extra_kwargs", extra_kwargs)
    options = ScoreOptions(
        max_tokens_per_query=extra.pop("max_tokens_per_query", 0),
        max_tokens_per_doc=extra.pop("max_tokens_per_doc", 0),
        template_variables=_as_dict("chat_template_kwargs", extra.pop("chat_template_kwargs", {})),
        template=template,
        query_param="data_1",
        document_param="data_2",
    )
    if extra:
        raise ArgumentError(
            f"extra_kwargs does not support {short_repr(next(iter(extra)))}, only "
            "chat_template_kwargs, max_tokens_per_query and max_tokens_per_doc."
        )
    return options


def _as_dict(name: str, given: Any) -> dict[str, Any]:
    """Returns a copy without the values that are None."""
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"{name} must be a dict, not {short_repr(given)}.")
    return {key: value for key, value in (given or {}).items() if value is not None}


def _params_for_each(params: Any, num_prompts: int) -> list[PoolingParams]:
    if isinstance(params, PoolingParams | None):
        return [params or PoolingParams()] * num_prompts
    if not isinstance(params, Collection) or not all(
        isinstance(item, PoolingParams) for item in params
    ):
        raise ArgumentError(
            f"pooling_params must be a PoolingParams or a list of them, not {short_repr(params)}."
        )
    if len(params) != num_prompts:
        raise RequestError(f"There are {num_prompts} prompts but {len(params)} pooling_params.")
    return list(params)


def _input_of(prompt: Any) -> Input:
    if prompt_images(prompt):
        raise RequestError("A prompt may hold only text, since no image is pooled.", "prompts")
    source = text_or_token_ids(prompt)
    return source if isinstance(source, str) else token_ids("prompts", source)
