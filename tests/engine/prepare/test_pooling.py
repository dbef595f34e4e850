"""The checks of a pooling request's parameters and tokens."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from stoker.contract.errors import RequestError
from stoker.contract.pooling import PoolerConfig, PoolingModel, PoolingParams, PoolingSpec
from stoker.engine.prepare.pooling import PoolingChecker

EMBEDDER = PoolingModel(tasks=("embed", "token_embed"), embedding_size=32)
MATRYOSHKA = replace(EMBEDDER, is_matryoshka=True)
CLASSIFIER = PoolingModel(tasks=("classify", "token_classify"), labels=("a", "b"))
STEPS = replace(CLASSIFIER, token_pooling="STEP", config=PoolerConfig(step_tag_id=9))
EMBED = PoolingSpec("embed")


def checker(model):
    return PoolingChecker(model, Mock(), max_model_len=8)


@pytest.mark.parametrize(
    "model, params, want",
    [
        (EMBEDDER, {}, {"reads_prefix_cache": True}),
        (EMBEDDER, {"skip_reading_prefix_cache": True}, {}),
        (replace(EMBEDDER, sequence_pooling="MEAN"), {}, {}),
        (EMBEDDER, {"task": "token_embed"}, {"task": "token_embed"}),
        (
            replace(MATRYOSHKA, use_activation=False, config=PoolerConfig(dimensions=4)),
            {},
            {"use_activation": False, "dimensions": 4, "reads_prefix_cache": True},
        ),
        (
            replace(MATRYOSHKA, use_activation=False, config=PoolerConfig(dimensions=4)),
            {"use_activation": True, "dimensions": 32},
            {"dimensions": 32, "reads_prefix_cache": True},
        ),
        (
            STEPS,
            {"task": "token_classify", "returned_token_ids": [1]},
            {"task": "token_classify", "step_tag_id": 9, "returned_columns": (1,)},
        ),
    ],
)
def test_defaults_come_from_the_model(model, params, want):
    assert checker(model).check_params(PoolingParams(**params)) == replace(EMBED, **want)


@pytest.mark.parametrize(
    "model, params, cause",
    [
        (None, {}, "--runner pooling"),
        (EMBEDDER, {"task": "classify"}, "only embed and token_embed"),
        (EMBEDDER, {"task": "score"}, "task must be one of"),
        (EMBEDDER, {"normalize": True}, "no argument 'normalize'"),
        (EMBEDDER, {"use_activation": "no"}, "true or false"),
        (EMBEDDER, {"dimensions": 8}, "does not support Matryoshka"),
        (MATRYOSHKA, {"dimensions": 0}, "dimensions must be a whole number"),
        (MATRYOSHKA, {"dimensions": 33}, "from 1 to 32"),
        (replace(MATRYOSHKA, matryoshka_dimensions=(16, 32)), {"dimensions": 8}, r"\[16, 32\]"),
        (CLASSIFIER, {"dimensions": 1}, "takes no dimensions"),
        (CLASSIFIER, {"task": "token_classify", "step_tag_id": 1}, "STEP"),
        (STEPS, {"task": "token_classify", "returned_token_ids": [2]}, "from 0 to 1"),
    ],
)
def test_bad_parameters_are_refused(model, params, cause):
    with pytest.raises(RequestError, match=cause):
        checker(model).check_params(PoolingParams(**params))


@pytest.mark.parametrize(
    "tokens, types, cause",
    [
        ([], (), "no tokens"),
        ([1] * 9, (), "maximum context length is 8 tokens"),
        ([1, 1], (0, 2), "token_type_ids"),
        ([1, 1], (1,), "token_type_ids"),
    ],
)
def test_bad_inputs_are_refused(tokens, types, cause):
    with pytest.raises(RequestError, match=cause):
        checker(replace(EMBEDDER, num_token_types=2)).check(tokens, EMBED, token_type_ids=types)


def test_types_and_a_prefix_count_only_where_the_model_has_a_use_for_them():
    def spec_for(model):
        given = {"token_type_ids": [0] * 5 + [1] * 3, "num_prefix_tokens": 2}
        return checker(model).check([7] * 8, EMBED, **given).pooling

    assert spec_for(replace(EMBEDDER, num_token_types=1)) == EMBED
    used = spec_for(replace(EMBEDDER, num_token_types=2, include_prompt=False))
    assert (list(used.token_types), used.first_pooled) == ([0] * 5 + [1] * 3, 2)
