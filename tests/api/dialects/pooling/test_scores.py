"""/score, /rerank and /classify, SageMaker's route to them, and their descriptions."""

import re

import numpy as np
import pytest

from stoker.api.dialects.pooling.routes import HANDLERS
from support.http.described import Described
from support.http.pooling import mean_vector, pair_logit, refusal, tokens_of

QUERY = "where?"
DOCUMENTS = ["here", "over there", "nowhere at all", "é"]


def scores(server, path="/score", **body):
    return [row["score"] for row in server.post(path, **body)["data"]]


@pytest.mark.parametrize(
    "names", ["queries documents", "queries items", "text_1 text_2", "data_1 data_2"]
)
def test_a_cross_encoder_reads_each_pair_with_its_token_types(reranker, names):
    body = dict(zip(names.split(), [QUERY, DOCUMENTS], strict=True))
    wanted = [pair_logit(reranker.oracle, QUERY, each).sigmoid().item() for each in DOCUMENTS]
    assert scores(reranker, **body) == pytest.approx(wanted, abs=1e-5)


def test_each_query_may_have_its_own_document(reranker):
    in_parts = {"content": [{"type": "text", "text": "b"}]}
    body = {"queries": ["a", in_parts], "documents": ["c", "d"], "use_activation": False}
    wanted = [pair_logit(reranker.oracle, *pair).item() for pair in ("ac", "bd")]
    assert scores(reranker, "/v1/score", **body) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "query", "document"),
    [
        ({"max_tokens_per_query": 2, "max_tokens_per_doc": 3}, "ab", "012"),
        ({"truncate_prompt_tokens": 10}, "abc", "0123"),
        ({"truncate_prompt_tokens": 20, "truncation_side": "left"}, "abcdef", "90123456789"),
        ({"truncate_prompt_tokens": -1, "max_tokens_per_doc": 4096}, "abcdef", "0123456789" * 6),
    ],
)
def test_truncation_shortens_the_texts_and_keeps_the_separators(reranker, options, query, document):
    found = scores(reranker, queries="abcdef", documents="0123456789" * 9, **options)
    assert found == scores(reranker, queries=query, documents=document[:55])


def test_an_embedders_score_is_the_cosine(embedder):
    query, *documents = (
        mean_vector(embedder.oracle, tokens_of(text)) for text in (QUERY, *DOCUMENTS)
    )
    found = scores(embedder, queries=QUERY, documents=DOCUMENTS, use_activation=False)
    np.testing.assert_allclose(found, np.array(documents) @ query, atol=1e-5)
    cut = scores(embedder, queries=["ab", "cd"], documents=["cde", "cde"], max_tokens_per_doc=2)
    assert cut[0] < 0.999 and cut[1] == pytest.approx(1)
    letters = list("abcdefghijklmnop")
    assert max(scores(embedder, queries=letters, documents=letters)) <= 1


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_lists_the_best_first(reranker, path):
    found = scores(reranker, queries=QUERY, documents=DOCUMENTS)
    wanted = [
        {"index": index, "document": {"text": DOCUMENTS[index]}, "relevance_score": found[index]}
        for index in np.argsort(found)[::-1]
    ]
    reply = reranker.post(path, query=QUERY, documents=DOCUMENTS)
    assert reply["results"] == wanted
    num_tokens = sum(len((QUERY + each).encode()) + 3 for each in DOCUMENTS)
    assert reply["usage"] == {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    wrapped = [{"text": each} for each in DOCUMENTS]
    reply = reranker.post(path, query=QUERY, documents=wrapped, top_n=1, return_documents=False)
    assert reply["results"] == [{"index": wanted[0]["index"], "relevance_score": max(found)}]


def test_the_request_that_the_start_suggests_works(embedder, reranker):
    for server, path in ((embedder, "/v1/embeddings"), (reranker, "/v1/rerank")):
        server.http.get("/health")  # The suggestion is printed before any reply.
        url, body = re.search(r"^curl (\S+) -d '(.*)'$", server.log, re.MULTILINE).groups()
        assert url == server.url + path
        assert server.http.post(path, content=body).status_code == 200


def test_classify_names_the_label(reranker):
    (row,) = reranker.post("/classify", input="a cat")["data"]
    (pooled,) = reranker.post("/pooling", input="a cat")["data"]
    assert row == {"index": 0, "label": "LABEL_0", "probs": pooled["data"], "num_classes": 1}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/score", {"queries": "a"}, "queries and documents"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "1:1, 1:N or N:N"),
        ("/score", {"text_1": "", "text_2": "a"}, "text_1 must not be empty"),
        ("/score", {"queries": "a", "items": ["b", 5]}, "items[1] must be a text"),
        ("/rerank", {"query": "a", "documents": []}, "documents must have from 1 to 1024"),
        ("/rerank", {"query": ["a"], "documents": ["b"]}, "query must be one text"),
        ("/rerank", {"query": "a", "documents": ["b", "c" * 61]}, "documents[1] has 65 tokens"),
        ("/rerank", {"query": "a", "documents": "b", "top_n": -1}, "top_n"),
        ("/rerank", {"query": "a", "documents": "b", "max_tokens_per_doc": -1}, "per_doc"),
        ("/rerank", {"query": "a", "documents": "b", "truncate_prompt_tokens": 2}, "no room"),
        ("/rerank", {"query": "a", "documents": {"content": [{"type": "image_url"}]}}, "only text"),
        ("/rerank", {"query": "a", "documents": [{"text": "b", "image": "c"}]}, "only text"),
        ("/v1/embeddings", {"input": "a"}, "Use /v1/rerank"),
        ("/pooling", {"input": "a", "dimensions": 1}, "takes no dimensions"),
        # This model has no chat template either, which is not what the user needs to hear.
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "/v1/rerank"),
    ],
)
def test_a_bad_request_is_told_its_cause(reranker, path, body, cause):
    assert cause in refusal(reranker, path, **body)


@pytest.mark.parametrize("path", [*HANDLERS, "/invocations"])
def test_a_model_that_generates_names_the_flag_that_makes_it_pool(server, path):
    assert "--runner pooling" in refusal(server, path, input="a")


def test_each_routes_example_is_as_described_and_sagemaker_finds_the_route(embedder, reranker):
    embedding, reranking = Described(embedder), Described(reranker)
    assert embedding.call("GET", "/v1/models")["data"][0]["pooling_task"] == "embed"
    for path in HANDLERS:
        api = embedding if "embed" in path else reranking
        body = api.schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        body = body["example"] | ({"task": "classify"} if path == "/pooling" else {})
        reply = api.post(path, **body)
        if path != "/v2/embed":
            rows = "results" if "rerank" in path else "data"
            assert api.post("/invocations", **body)[rows] == reply[rows]
