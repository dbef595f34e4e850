"""Compares published pooling models with sentence-transformers and transformers, from the text on.

With `-s`, each test prints the figure that docs/benchmarks.md gives.
"""

import functools

import pytest
import torch
import transformers
from torch.nn.functional import cosine_similarity

from stoker import LLM, PoolingParams
from support.checkpoints.encoders import PUBLISHED_ENCODERS
from support.files import MINILM, PROSE_FILE, SMOL, downloaded
from support.marks import full

EMBEDDERS = [MINILM, "intfloat/e5-small-v2", PUBLISHED_ENCODERS["modernbert"]]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROSE = PROSE_FILE.read_text()
TEXTS = [
    "a",
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Où est la bibliothèque ? 図書館はどこですか。 🙂",
    "def mean(xs):\n\treturn sum(xs) / len(xs)",
    *(PROSE[100 * n :][:length].strip() for n, length in enumerate((60, 150, 400, 900, 3000))),
]
CUT = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}, "use_tqdm": False}
# Each has the settings, and the cosine that every vector must exceed.
PRECISIONS = {
    "fp32": ({"dtype": "float32"}, 0.9999),
    "default": ({}, 0.999),
    "int8": ({"quantization": "int8"}, 0.998),
}


def lowest_cosine(got, want):
    return cosine_similarity(got.double(), want.double(), dim=-1).min().item()


@functools.cache
def library_embeddings(name):
    library = pytest.importorskip("sentence_transformers")
    downloaded(name)
    model = library.SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(TEXTS, convert_to_tensor=True, batch_size=1)


@pytest.mark.full
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_matches_sentence_transformers(name, precision):
    settings, bound = PRECISIONS[precision]
    want = library_embeddings(name)
    with LLM(name, **settings) as llm:
        got = torch.tensor([each.outputs.embedding for each in llm.embed(TEXTS, **CUT)])
        alone = llm.embed(TEXTS[2], **CUT)[0].outputs.embedding
    print(f"\n{name}, {precision}: lowest cosine {lowest_cosine(got, want):.7f}")
    assert lowest_cosine(got, want) > bound
    torch.testing.assert_close(got.norm(dim=1), want.norm(dim=1), rtol=0.01, atol=0)
    assert alone == got[2].tolist()


@pytest.mark.full
@pytest.mark.parametrize("precision, most_error", [("fp32", 1e-3), ("default", 0.1), ("int8", 0.2)])
def test_a_reranker_matches_sentence_transformers(precision, most_error):
    library = pytest.importorskip("sentence_transformers")
    downloaded(RERANKER)
    pairs = [(TEXTS[1], text) for text in TEXTS]
    model = library.CrossEncoder(RERANKER, device="cpu")
    want = model.predict(pairs, convert_to_tensor=True, batch_size=1)
    settings, bound = PRECISIONS[precision]
    with LLM(RERANKER, **settings) as llm:
        got = torch.tensor([each.outputs.score for each in llm.score(TEXTS[1], TEXTS, **CUT)])
    cosine, error = lowest_cosine(got, want), (got - want).abs().max()
    print(f"\n{RERANKER}, {precision}: cosine {cosine:.7f}, largest error {error:.5f}")
    assert cosine > bound and error < most_error
    assert got.argmax() == 2


@pytest.mark.parametrize(
    "name, precision",
    [
        (MINILM, "default"),
        full(PUBLISHED_ENCODERS["roberta"], "fp32"),
        full(PUBLISHED_ENCODERS["xlm-roberta"], "fp32"),
        full(PUBLISHED_ENCODERS["xlm-roberta"], "default"),
        full(SMOL, "fp32"),
    ],
)
def test_every_tokens_state_matches_transformers(name, precision):
    folder = downloaded(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    oracle = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    oracle.requires_grad_(False)
    settings, bound = PRECISIONS[precision]
    texts = [TEXTS[1], TEXTS[3], TEXTS[6]]
    with LLM(name, runner="pooling", max_model_len=128, **settings) as llm:
        results = llm.encode(texts, pooling_task="token_embed", use_tqdm=False)
    assert [each.prompt_token_ids for each in results] == tokenizer(texts).input_ids
    want = [oracle(torch.tensor([each.prompt_token_ids]))[0][0] for each in results]
    cosine = lowest_cosine(torch.cat([each.outputs.data for each in results]), torch.cat(want))
    print(f"\n{name}, {precision}: lowest cosine of a token {cosine:.7f}")
    assert cosine > bound


@pytest.mark.full
def test_a_token_classifier_that_has_only_vocab_txt_matches_transformers():
    name = "dslim/bert-base-NER"
    downloaded(name)
    text = "Ada Lovelace worked in London."
    with LLM(name, dtype="float32") as llm:
        logits = PoolingParams(use_activation=False)
        (result,) = llm.encode(text, logits, pooling_task="token_classify", use_tqdm=False)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    oracle = transformers.AutoModelForTokenClassification.from_pretrained(name)
    want = oracle(**inputs).logits[0].detach()
    torch.testing.assert_close(result.outputs.data, want, rtol=0, atol=1e-3)
