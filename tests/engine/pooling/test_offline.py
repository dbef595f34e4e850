"""`LLM.embed`, `classify`, `score` and `encode`, and the templates of rerankers."""

import asyncio
import subprocess
import sys
from functools import partial

import pytest
import tokenizers
import torch

from stoker import LLM
from stoker.contract.pooling import PoolingParams
from stoker.engine.pooling.outputs import EmbeddingRequestOutput
from support.checkpoints.encoders import write_decoder, write_encoder, write_modules
from support.checkpoints.tiny import END
from support.http.pooling import hidden_states, pair_logit, tokens_of

QWEN3_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
)
QWEN3_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
CUTS = {"max_tokens_per_query": 1, "max_tokens_per_doc": 4}  # The second falls inside an "é".


@pytest.fixture(scope="module")
def token_embedder(tmp_path_factory):
    """Its default prompt is "p: "."""
    folder = tmp_path_factory.mktemp("tokens")
    oracle = write_encoder(folder)
    write_modules(folder, prompts={"passage": "p: "}, default_prompt_name="passage")
    with LLM(folder, dtype="float32", pooler_config={"task": "token_embed"}) as model:
        model.oracle = oracle
        yield model


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """A reranker that is started as vLLM's example starts Qwen3's, but with no template."""
    folder = tmp_path_factory.mktemp("qwen3")
    oracle = write_decoder(folder, head="ForCausalLM")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["no", "yes", "<|im_start|>", "<|im_end|>", "<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    with LLM(folder, dtype="float32", runner="pooling", hf_overrides=overrides) as model:
        model.oracle, model.tokens_of = oracle, lambda text: tokenizer.encode(text).ids
        yield model


def qwen3_text(query, document, instruction=WEB_SEARCH):
    return f"{QWEN3_OPENING}{instruction}\n<Query>: {query}\n<Document>: {document}{QWEN3_CLOSING}"


def test_python_and_http_give_the_same_bits(embedder):
    texts = ["a cat", "x" * 100]
    rows = embedder.post("/v1/embeddings", input=texts, truncate_prompt_tokens=9)["data"]
    with LLM(embedder.folder, dtype="float32") as llm:
        prompts = [{"prompt": texts[0]}, texts[1], {"prompt_token_ids": tokens_of("a cat")}]
        results = llm.embed(prompts, tokenization_kwargs={"truncate_prompt_tokens": 9})
        sizes = [PoolingParams(dimensions=12), PoolingParams()]
        cut, whole = llm.embed(["a", "a"], pooling_params=sizes)
        with pytest.raises(ValueError, match=r"prompts\[1\] has 102 tokens"):
            llm.embed(texts)
        with pytest.raises(ValueError, match=r"prompts\[1\] has 102 tokens"):
            llm.embed(texts, pooling_params=sizes)
        with pytest.raises(ValueError, match="embed or score"):
            llm.classify("a")
        with pytest.raises(ValueError, match="embed or score"):
            llm.chat([{"role": "user", "content": "a"}])
    assert [each.outputs.embedding for each in results] == [
        rows[index]["embedding"] for index in (0, 1, 0)
    ]
    assert isinstance(results[1], EmbeddingRequestOutput)
    assert results[1].prompt_token_ids == tokens_of("x" * 7)
    assert (cut.outputs.hidden_size, whole.outputs.hidden_size) == (12, 48)


def test_a_token_embedder_gives_tensors_and_scores_by_max_sim(token_embedder):
    texts = ["where?", "here", "over there"]
    query, *documents = (
        torch.nn.functional.normalize(hidden_states(token_embedder.oracle, tokens_of(f"p: {text}")))
        for text in texts
    )
    (result,) = token_embedder.embed(texts[0])
    torch.testing.assert_close(result.outputs.data, query)
    (pooled,) = token_embedder.encode(texts[0], pooling_task="embed")
    assert EmbeddingRequestOutput.from_base(pooled).outputs.hidden_size == 48
    wanted = [(query @ each.T).max(1).values.sum().item() for each in documents]
    found = [each.outputs.score for each in token_embedder.score(texts[0], texts[1:])]
    assert found == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("setup", "kind"),
    [
        pytest.param("", "torch.Tensor", marks=pytest.mark.full),  # torch is slow to import.
        ("sys.modules['torch'] = None", "numpy.ndarray"),  # Python then finds no such module.
    ],
)
def test_the_type_of_data_depends_only_on_what_is_installed(setup, kind):
    script = f"""
import array, sys
from stoker.engine.offline.pooling import float_tensor
assert not {{"numpy", "torch"}} & sys.modules.keys()
{setup}
data = float_tensor(array.array("f", range(4)).tobytes(), (2, 2))
data += 1
print(type(data), data.tolist(), tuple(float_tensor(b"", (0, 2)).shape))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == f"<class '{kind}'> [[1.0, 2.0], [3.0, 4.0]] (0, 2)\n"


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"instruction": "Find it"}, "does not support 'instruction'"),
        ({"chat_template_kwargs": "Find it"}, "chat_template_kwargs must be a dict"),
        (["Find it"], "extra_kwargs must be a dict"),
    ],
)
def test_an_option_that_score_would_not_read_is_refused(qwen3, extra, cause):
    with pytest.raises(ValueError, match=cause):
        qwen3.score("q", "d", pooling_params=PoolingParams(extra_kwargs=extra))


def test_a_cross_encoders_default_prompt_goes_before_the_query(tmp_path):
    oracle = write_encoder(tmp_path, head="ForSequenceClassification", num_labels=1)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.Transformer"}]')
    settings = '{"prompts": {"query": "q: "}, "default_prompt_name": "query"}'
    (tmp_path / "config_sentence_transformers.json").write_text(settings)
    with LLM(tmp_path, dtype="float32") as llm:
        (result,) = llm.score("a", "b", pooling_params=PoolingParams(use_activation=False))
    assert result.outputs.score == pytest.approx(pair_logit(oracle, "q: a", "b").item(), abs=1e-4)


def test_qwen3s_reranker_gets_its_template_and_scores_yes_against_no(qwen3):
    (result,) = qwen3.score("why?", "because")
    tokens = qwen3.tokens_of(qwen3_text("why?", "because"))
    assert result.prompt_token_ids == tokens
    no, yes = qwen3.oracle(torch.tensor([tokens])).logits[0, -1, END + 1 : END + 3]
    assert result.outputs.score == pytest.approx((yes - no).sigmoid().item(), abs=1e-4)
    (classified,) = qwen3.classify(qwen3_text("why?", "because"))
    assert classified.outputs.probs == [result.outputs.score]


def test_a_prompts_own_salt_or_the_calls_keeps_it_from_the_cache(qwen3):
    def is_cached(prompt, **options):
        return qwen3.classify(prompt, **options)[0].num_cached_tokens > 0

    text = "salted " * 9
    assert [is_cached(text), is_cached(text)] == [False, True]
    assert not is_cached({"prompt": text, "cache_salt": "a"})
    assert [is_cached(text, cache_salt="a"), is_cached(text, cache_salt=5)] == [True, False]


def test_the_template_takes_an_instruction_survives_truncation_and_is_applied_once(qwen3):
    def tokens(query, document, template=None, limit=None, **extra):
        params = PoolingParams(extra_kwargs=extra)
        score = partial(qwen3.score, pooling_params=params, truncate_prompt_tokens=limit)
        return score(query, document, chat_template=template)[0].prompt_token_ids

    asked = {"instruction": "Find it"}
    wanted = qwen3.tokens_of(qwen3_text("q", "abc", "Find it"))
    assert tokens("q", "abc", chat_template_kwargs=asked) == wanted
    assert tokens("qr", "abcé", chat_template_kwargs=asked, **CUTS) == wanted
    assert tokens("q", "abc" * 500, limit=len(wanted), chat_template_kwargs=asked) == wanted
    assert tokens("q" * 9000, "abc", limit=len(wanted) + 2, chat_template_kwargs=asked) == (
        qwen3.tokens_of(qwen3_text("qqq", "abc", "Find it"))
    )
    with pytest.raises(ValueError, match="template and instruction"):
        tokens("q", "d", chat_template_kwargs={"instruction": "x" * 10**6})
    query, _, document = qwen3_text("q", "abc", "Find it").partition("<Document>")
    assert tokens(query, "<Document>" + document) == wanted

    by_role = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
    found = tokens("q", "d", by_role, chat_template_kwargs=asked)
    assert found == qwen3.tokens_of("system=Find it;query=q;document=d;")
    found = tokens("q", "d", "{{ instruction }}:" + by_role, chat_template_kwargs=asked)
    assert found == qwen3.tokens_of("Find it:query=q;document=d;")
    with pytest.raises(ValueError, match="drops a message"):
        tokens("q", "d", "{{ messages[0].content }}")


@pytest.mark.full
def test_a_classifier_of_several_labels_does_not_score_and_encodes_asynchronously(tmp_path):
    from stoker import AsyncEngineArgs, AsyncLLMEngine

    oracle = write_encoder(tmp_path, head="ForSequenceClassification", num_labels=3)
    wanted = oracle(torch.tensor([tokens_of("a cat")])).logits[0].softmax(0).tolist()
    with LLM(tmp_path, dtype="float32") as llm:
        assert llm.classify("a cat")[0].outputs.probs == pytest.approx(wanted, abs=1e-5)
        with pytest.raises(ValueError, match="exactly one label"):
            llm.score("a", "b")

    async def encode(engine):
        return [each async for each in engine.encode("a cat", PoolingParams(), "mine")]

    arguments = AsyncEngineArgs(model=str(tmp_path), dtype="float32")
    with AsyncLLMEngine.from_engine_args(arguments) as engine:
        (result,) = asyncio.run(encode(engine))
    assert result.request_id == "mine"
    assert result.outputs.data.tolist() == pytest.approx(wanted, abs=1e-5)
