"""A RAG pipeline on real models, through LangChain's and LiteLLM's clients."""

import pytest

from support.files import downloaded
from support.http.server import serve

pytestmark = pytest.mark.full

PASSAGES = [
    "The Eiffel Tower was finished in 1889 and is 330 metres tall.",
    "Paris has many towers, bridges and museums that tourists love.",
    "Honey bees tell one another where flowers are by a waggle dance.",
    "Bumblebees nest in the ground and make very little honey.",
    "Water boils at a lower temperature on a mountain, because the air pressure is lower.",
    "Mountain water is often bottled and sold in shops.",
    "A sourdough starter is a culture of wild yeast and bacteria.",
    "The stoker shovelled coal into the furnace of the steam ship.",
]
ANSWERS = {
    "How high is the famous iron landmark in Paris?": 0,
    "How do bees communicate the location of food?": 2,
    "Why does cooking take longer at high altitude?": 4,
    "Who keeps the fire going on a steamer?": 7,
}


@pytest.fixture(scope="module")
def servers():
    embedder = downloaded("sentence-transformers/all-MiniLM-L6-v2")
    reranker = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    with serve(embedder) as embedding, serve(reranker) as reranking:
        yield embedding, reranking


@pytest.fixture
def litellm(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # It would download its prices.
    module = pytest.importorskip("litellm")
    monkeypatch.setattr(module, "telemetry", False, raising=False)
    return module


def best_passage(litellm, server, query, candidates):
    ranked = litellm.rerank(
        model="hosted_vllm/m", api_base=server.url, query=query, documents=candidates, top_n=1
    )
    (best,) = ranked.results
    assert best["document"]["text"] == candidates[best["index"]]
    return candidates[best["index"]]


def test_langchain_retrieves_and_litellm_reranks(servers, litellm, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    langchain_openai = pytest.importorskip("langchain_openai")
    from langchain_core.vectorstores import InMemoryVectorStore

    embedding, reranking = servers
    embeddings = langchain_openai.OpenAIEmbeddings(
        model="m",
        base_url=f"{embedding.url}/v1",
        api_key="none",
        check_embedding_ctx_length=False,
        model_kwargs={"extra_body": {"truncate_prompt_tokens": -1}},
    )
    store = InMemoryVectorStore.from_texts([*PASSAGES, "Far too long. " * 200], embeddings)
    for query, answer in ANSWERS.items():
        candidates = [each.page_content for each in store.similarity_search(query, k=3)]
        assert best_passage(litellm, reranking, query, candidates) == PASSAGES[answer]


def test_litellm_retrieves_and_reranks(servers, litellm):
    embedding, reranking = servers

    def embed(texts):
        reply = litellm.embedding("hosted_vllm/m", input=texts, api_base=f"{embedding.url}/v1")
        return [row["embedding"] for row in reply.data]

    vectors = dict(zip(PASSAGES, embed(PASSAGES), strict=True))
    for (query, answer), asked in zip(ANSWERS.items(), embed(list(ANSWERS)), strict=True):
        cosines = {
            passage: sum(a * b for a, b in zip(asked, vector, strict=True))
            for passage, vector in vectors.items()
        }
        candidates = sorted(cosines, key=cosines.get)[-3:]
        assert best_passage(litellm, reranking, query, candidates) == PASSAGES[answer]
