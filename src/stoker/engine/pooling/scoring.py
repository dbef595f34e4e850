"""Scores documents against queries, in the way that the model allows.

An embedder's score is the cosine of two vectors, and a token embedder's is their MaxSim. A
cross-encoder reads both texts as one input, and its one label is the score.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from stoker.contract.errors import RequestError, short_repr
from stoker.contract.messages import MaxSim
from stoker.contract.params import number
from stoker.contract.pooling import Pooled, PoolingModel, PoolingParams, PoolingTask
from stoker.engine.engine import Engine
from stoker.engine.pooling.inputs import prepare_inputs, prompt_prefix
from stoker.engine.pooling.pairs import PairBuilder
from stoker.engine.pooling.results import list_of_values, values_of
from stoker.engine.pooling.tokenizing import InputOptions, item_name, refuse_empty
from stoker.engine.prepare.prompts import Prompt
from stoker.text.chat import score_template
from stoker.text.chat.score_template import Render

_MAX_SIM_CALL_BYTES = 4 << 20  # A worker scores about this much between two steps.
_IMAGE_KEYS = ("image", "multi_modal_data")  # as Jina's clients and vLLM's prompts name them


class ScoreOptions(NamedTuple):
    max_tokens_per_query: int = 0  # 0 is no limit
    max_tokens_per_doc: int = 0
    template_variables: Mapping[str, Any] = {}  # such as `instruction`
    template: str | None = None  # a score template to use in place of the model's
    query_param: str = "queries"  # These two name the request's fields in errors.
    document_param: str = "documents"


class ScoreJob(NamedTuple):
    """The prompts to run. An embedder's begin with its queries, and a cross-encoder's are pairs."""

    prompts: list[Prompt]
    num_queries: int  # the prompts that are queries

    def parts(self) -> Iterator[tuple[int, ...]]:
        """Yields, for each score, the indexes of the prompts that it comes from."""
        for index in range(self.num_queries, len(self.prompts)):
            if self.num_queries:
                yield (index - self.num_queries) % self.num_queries, index
            else:
                yield (index,)


def score_texts(given: Any, param: str) -> list[str]:
    """Returns one side's texts, given one or several. Each may be wrapped in an object."""
    is_one = isinstance(given, str | Mapping) or not hasattr(given, "__iter__")
    items = [given] if is_one else list(given)
    if not items:
        raise RequestError(f"{param} must not be empty.", param)
    texts = []
    for index, item in enumerate(items):
        match item:
            case Mapping() if any(item.get(name) for name in _IMAGE_KEYS):
                raise _only_text_error(param)
            case str(text) | {"text": str(text)} | {"prompt": str(text)}:
                texts.append(text)
            case {"content": [*parts]}:
                texts.append(_join_text_parts(parts, param))
            case _:
                name = item_name(param, index, len(items))
                raise RequestError(f"{name} must be a text, not {short_repr(item)}.", param)
    refuse_empty(texts, param)
    return texts


def _join_text_parts(parts: Sequence[Any], param: str) -> str:
    texts = []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise _only_text_error(param)
    return "\n".join(texts)


def _only_text_error(param: str) -> RequestError:
    return RequestError(f"{param} may hold only text, since no image is pooled.", param)


def prepare_scores(
    engine: Engine,
    queries: Sequence[str],
    documents: Sequence[str],
    params: PoolingParams,
    options: InputOptions,
    scoring: ScoreOptions,
) -> ScoreJob:
    """Pairs one query with each document, or each query with its own. Raises `RequestError`."""
    model = engine.pooling_checker.model
    spec = engine.pooling_checker.check_params(replace(params, task=_scoring_task(model)))
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"There are {len(queries)} queries and {len(documents)} documents. Their numbers must "
            "be 1:1, 1:N or N:N.",
            scoring.query_param,
        )
    # A limit above the context is harmless, and Cohere's clients often send one.
    max_query_tokens, max_document_tokens = (
        number(name, getattr(scoring, name), int, 0, 2**31 - 1)
        for name in ("max_tokens_per_query", "max_tokens_per_doc")
    )
    if model.is_classifier:
        builder = PairBuilder(
            engine,
            spec,
            options,
            max_query_tokens=max_query_tokens,
            max_document_tokens=max_document_tokens,
            param=scoring.document_param,
        )
        return ScoreJob(_join_pairs(engine, builder, queries, documents, scoring), num_queries=0)

    prepare = partial(prepare_inputs, engine, spec=spec, options=options)
    prefix = prompt_prefix(model)
    prompts = prepare(
        queries, prefix=prefix, max_text_tokens=max_query_tokens, param=scoring.query_param
    )
    prompts += prepare(
        documents, prefix=prefix, max_text_tokens=max_document_tokens, param=scoring.document_param
    )
    return ScoreJob(prompts, num_queries=len(queries))


async def compute_scores(engine: Engine, job: ScoreJob, results: Sequence[Pooled]) -> list[float]:
    """Returns a score for each document, given the result of each of the job's prompts."""
    import asyncio  # importing it at the top would delay the start of the workers

    if not job.num_queries:
        return [values_of(result)[0] for result in results]
    pairs = [(results[query], results[document]) for query, document in job.parts()]
    if len(results[0].shape) == 1:
        return await asyncio.to_thread(lambda: [_cosine(*pair) for pair in pairs])
    # MaxSim is a matrix product, and the front has no NumPy.
    scores: list[float] = []
    for group in _bounded_groups(pairs):
        from_each_replica = await engine.call(partial(MaxSim, pairs=group))
        scores += from_each_replica[0]
    return scores


def _scoring_task(model: PoolingModel) -> PoolingTask:
    if not model.is_classifier:
        return model.task
    if "classify" not in model.tasks or len(model.labels) != 1:
        kind = "token" if "classify" not in model.tasks else "text"
        raise RequestError(
            f"This model gives {len(model.labels)} label(s) to each {kind}, but a score needs an "
            "embedder, or a classifier with exactly one label for each text. "
            f"{model.how_to_use}",
            "model",
        )
    return "classify"


def _join_pairs(
    engine: Engine,
    builder: PairBuilder,
    queries: Sequence[str],
    documents: Sequence[str],
    scoring: ScoreOptions,
) -> list[Prompt]:
    render = _template(engine, scoring)
    if render:
        render = score_template.unless_written_out(render)
        return builder.join_as_text(queries, documents, render, is_template=True)
    model = engine.pooling_checker.model
    queries = [prompt_prefix(model) + query for query in queries]  # as in sentence-transformers
    if model.use_sep_token:
        return builder.join_by_tokenizer(queries, documents)
    return builder.join_as_text(queries, documents, operator.add, is_template=False)


def _template(engine: Engine, scoring: ScoreOptions) -> Render | None:
    """Returns the template that was asked for, or else the model's own, or else Qwen3's."""
    model = engine.pooling_checker.model
    variables = engine.settings.default_chat_template_kwargs | dict(scoring.template_variables)
    if default_instruction := prompt_prefix(model):
        variables.setdefault("instruction", default_instruction)
    source = engine.template.default_source if scoring.template is None else scoring.template
    is_asked_for = scoring.template is not None or engine.settings.chat_template is not None
    if source is not None and (is_asked_for or score_template.is_score_template(source)):
        return score_template.template_renderer(source, engine.tokenizer.named_tokens | variables)
    return score_template.qwen3_renderer(variables) if _is_qwen3_reranker(engine) else None


def _is_qwen3_reranker(engine: Engine) -> bool:
    """A copy that was converted to a plain classifier can only be known by its name."""
    tokenizer = engine.tokenizer
    if tokenizer.token_id("<|im_start|>") is None:
        return False
    answers = [tokenizer.piece(token) for token in engine.pooling_checker.model.classifier_tokens]
    is_named = "qwen3-reranker" in engine.files.name.lower().replace("_", "-")
    return is_named or (answers == ["no", "yes"] and tokenizer.token_id("<think>") is not None)


def _cosine(first: Pooled, second: Pooled) -> float:
    a, b = list_of_values(first), list_of_values(second)
    lengths = math.hypot(*a) * math.hypot(*b)
    cosine = sum(map(operator.mul, a, b)) / lengths if lengths else 0.0
    return max(-1.0, min(1.0, cosine))  # Rounding can take it just outside.


def _bounded_groups(pairs: list[tuple[Pooled, Pooled]]) -> Iterator[list[tuple[Pooled, Pooled]]]:
    group = []
    num_bytes = 0
    for query, document in pairs:
        group.append((query, document))
        num_bytes += len(query.data) + len(document.data)
        if num_bytes >= _MAX_SIM_CALL_BYTES:
            yield group
            group = []
            num_bytes = 0
    if group:
        yield group
