"""/v1/embeddings, /pooling and /v2/embed."""

import base64
import json
import struct

import numpy as np
import openai
import pytest
import torch

from stoker.api.dialects.pooling.encoding import pack
from stoker.contract.pooling import Pooled
from support.checkpoints.encoders import write_decoder
from support.checkpoints.tiny import END, START
from support.http.pooling import (
    CONTEXT,
    WIDTH,
    hidden_states,
    mean_vector,
    refusal,
    serve_embedder,
    tokens_of,
)
from support.http.server import in_flight, send_without_reading, serve
from support.processes import wait_for

EMBEDDINGS, COHERE = "/v1/embeddings", "/v2/embed"
TEXTS = ["a cat", "déjà vu 字", "x" * (CONTEXT - 2)]
LONG = "0123456789" * 10
TORCH_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def embed(server, **body):
    return [row["embedding"] for row in server.post(EMBEDDINGS, **body)["data"]]


def torch_bytes(values, dtype):
    return torch.tensor(values).to(TORCH_DTYPES[dtype]).view(torch.uint8).numpy().tobytes()


def test_openais_client_gets_the_models_vectors_and_the_metrics_count_them(embedder):
    names = ("request_success_total", "prompt_tokens_total")
    before = [embedder.metric(name) for name in names]
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="m", input=TEXTS)  # It asks for base64.
    wanted = [mean_vector(embedder.oracle, tokens_of(text)) for text in TEXTS]
    np.testing.assert_allclose([row.embedding for row in reply.data], wanted, atol=1e-5)
    assert [row.index for row in reply.data] == [0, 1, 2]
    num_tokens = sum(len(tokens_of(text)) for text in TEXTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == num_tokens
    assert [embedder.metric(name) for name in names] == [before[0] + 3, before[1] + num_tokens]
    assert embed(embedder, input=TEXTS) == [row.embedding for row in reply.data]


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"input": "ab"}, tokens_of("ab")),
        ({"input": [7, 8]}, [7, 8]),
        ({"input": "ab", "add_special_tokens": False}, [97, 98]),
        ({"input": "ab", "input_type": "query"}, tokens_of("q: ab")),
        ({"messages": [{"role": "user", "content": "hi"}]}, tokens_of("user: hi")),
        ({"input": [[{"role": "user", "content": "hi"}]]}, tokens_of("user: hi")),
        (
            {"input": [{"role": "user", "content": "hi"}], "add_generation_prompt": True},
            [*tokens_of("user: hi"), START, *b"assistant: "],
        ),
        ({"input": LONG, "truncate_prompt_tokens": -1}, tokens_of(LONG[: CONTEXT - 2])),
        ({"input": LONG * 3000, "truncate_prompt_tokens": 5}, tokens_of("012")),
        ({"input": LONG, "truncate_prompt_tokens": 5, "truncation_side": "left"}, tokens_of("789")),
        (
            {"input": LONG * 3000, "input_type": "query"}
            | {"truncate_prompt_tokens": 7, "truncation_side": "left"},
            tokens_of("q: 89"),
        ),
        ({"input": LONG, "truncate_prompt_tokens": 2}, [START, END]),
        ({"input": list(range(100)), "truncate_prompt_tokens": 3}, [0, 1, 2]),
    ],
)
def test_each_form_of_input_makes_these_tokens(embedder, body, tokens):
    reply = embedder.post(EMBEDDINGS, **body)
    assert reply["usage"]["prompt_tokens"] == len(tokens)
    assert [row["embedding"] for row in reply["data"]] == embed(embedder, input=[tokens])


def test_the_largest_batch_keeps_its_order_and_bits_in_every_format(embedder):
    texts = [str(number) for number in range(1024)]
    vectors = embed(embedder, input=texts)
    for index in (0, 700, 1023):
        assert [vectors[index]] == embed(embedder, input=texts[index])
    data = np.float32(vectors).tobytes()
    encoded = embed(embedder, input=texts, encoding_format="base64")
    assert b"".join(map(base64.b64decode, encoded)) == data
    raw = embedder.http.post(EMBEDDINGS, json={"input": texts, "encoding_format": "bytes_only"})
    assert raw.content == data and "metadata" not in raw.headers


def test_dimensions_cut_before_normalising_and_activation_can_be_off(embedder):
    tokens = tokens_of("a cat")
    (cut,) = embed(embedder, input="a cat", dimensions=16)
    assert cut == pytest.approx(mean_vector(embedder.oracle, tokens, 16), abs=1e-5)
    (raw,) = embed(embedder, input="a cat", use_activation=False)
    assert raw == pytest.approx(hidden_states(embedder.oracle, tokens).mean(0).tolist(), abs=1e-4)


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_values_round_as_in_torch(dtype):
    # Every finite fp16 value includes each tie of FP8, and adding half a step makes those of fp16.
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.concatenate([halves, halves * np.float32(1 + 2**-11), np.float32([1e9])])
    values = np.concatenate([values, -values])
    packed = pack(Pooled(values.tobytes(), values.shape), dtype, "native")
    if dtype == "fp8_e4m3":  # It has no infinity.
        values = values.clip(-448, 448)
    assert packed == torch_bytes(values, dtype)


def test_raw_bytes_are_described_by_their_header(embedder):
    body = {"input": ["ab", "c"], "task": "token_embed", "request_id": "é\r\nX: y"}
    matrices = [row["data"] for row in embedder.post("/pooling", **body)["data"]]
    body |= {"encoding_format": "bytes", "embed_dtype": "float16", "endianness": "big"}
    reply = embedder.http.post("/pooling", json=body)
    metadata = json.loads(reply.headers["metadata"])
    assert metadata["id"] == "pooling-é\r\nX: y" and metadata["usage"]["total_tokens"] == 7
    for row, matrix in zip(metadata["data"], matrices, strict=True):
        found = np.frombuffer(reply.content[row["start"] : row["end"]], ">f2")
        assert (found.reshape(row["shape"]) == np.float16(matrix)).all()


@pytest.mark.parametrize("num_inputs", [1, 20])  # The longer reply is written in slices.
def test_pooling_gives_a_row_for_each_token(embedder, num_inputs):
    body = {"input": [TEXTS[2]] * num_inputs, "task": "token_embed", "use_activation": False}
    rows = embedder.post("/pooling", **body)["data"]
    wanted = hidden_states(embedder.oracle, tokens_of(TEXTS[2]))
    np.testing.assert_allclose([row["data"] for row in rows], [wanted] * num_inputs, atol=1e-4)


def test_coheres_types_prompts_and_truncation(embedder):
    kinds = ["float", "base64", "binary", "ubinary"]
    reply = embedder.post(COHERE, texts=[LONG], input_type="document", embedding_types=kinds)
    (vector,) = embed(embedder, input=("doc: " + LONG)[: CONTEXT - 2])
    signs = np.packbits(np.array(vector) >= 0).astype(int)
    assert reply["embeddings"] == {
        "float": [vector],
        "base64": [base64.b64encode(struct.pack(f"<{WIDTH}f", *vector)).decode()],
        "ubinary": [signs.tolist()],
        "binary": [(signs - 128).tolist()],
    }
    assert reply["texts"] == [LONG] and reply["meta"]["billed_units"]["input_tokens"] == CONTEXT
    parts = [{"content": [{"type": "text", "text": LONG}]}]
    reply = embedder.post(COHERE, inputs=parts, truncate="START", max_tokens=4, output_dimension=12)
    assert reply["embeddings"] == {"float": embed(embedder, input="89", dimensions=12)}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (EMBEDDINGS, {}, "input must be a text"),
        (EMBEDDINGS, {"input": ""}, "input must not be empty"),
        (EMBEDDINGS, {"input": ["a", ""]}, "input[1] must not be empty"),
        (EMBEDDINGS, {"input": [[]]}, "must not be empty"),
        (EMBEDDINGS, {"input": []}, "from 1 to 1024"),
        (EMBEDDINGS, {"input": ["a"] * 1025}, "from 1 to 1024"),
        (EMBEDDINGS, {"input": ["a", None]}, "input must be a text"),
        (EMBEDDINGS, {"input": [1, "a"]}, "token ids"),
        (EMBEDDINGS, {"input": [[100_000]]}, "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": ["a", LONG]}, "length is 64 tokens. However, input[1] has 102"),
        (EMBEDDINGS, {"input": LONG * 3000}, "300000 characters"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 65}, "truncate_prompt_tokens"),
        (EMBEDDINGS, {"input": "a", "dimensions": 20}, "[12, 16, 48]"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "normalize": True}, "use_activation"),
        (EMBEDDINGS, {"input": "a", "padding": "max_length"}, "padding"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        (EMBEDDINGS, {"messages": []}, "messages must be a conversation"),
        (EMBEDDINGS, {"messages": [{"role": "user"}], "chat_template": "x"}, "--trust-request"),
        (EMBEDDINGS, {"input": "a", "messages": [{"role": "user"}]}, "not both"),
        (
            EMBEDDINGS,
            {"messages": [[{"role": "user"}]] * 1024, "chat_template_kwargs": {"x": "x" * 9000}},
            "for each of 1024 conversations",
        ),
        ("/pooling", {"input": "a", "task": "classify"}, "only embed and token_embed"),
        ("/classify", {"input": "a"}, "Use /v1/embeddings"),
        ("/v1/completions", {"prompt": "a"}, "Use /v1/embeddings"),
        ("/v1/responses", {"input": "a"}, "does not generate text"),
        (COHERE, {"texts": ["a"], "input_type": "clustering"}, "only document, query"),
        (COHERE, {"texts": ["a"], "inputs": []}, "exactly one"),
        (COHERE, {"images": ["data:image/png;base64,"]}, "no image is pooled"),
        (COHERE, {"texts": [LONG], "truncate": "NONE"}, "maximum context length"),
        (COHERE, {"texts": ["abc"], "truncate": "NONE", "max_tokens": 4}, "max_tokens is 4"),
        (COHERE, {"texts": ["a"], "output_dimension": 12, "embedding_types": ["binary"]}, "of 8"),
    ],
)
def test_a_bad_request_is_told_its_cause(embedder, path, body, cause):
    assert cause in refusal(embedder, path, **body)


def test_a_client_that_leaves_aborts_its_inputs(embedder):
    with embedder.faults.held():
        with send_without_reading(embedder, EMBEDDINGS, input=["a"] * 9):
            wait_for(lambda: in_flight(embedder))
        wait_for(lambda: in_flight(embedder) == 0)
    assert embedder.metric("request_success_total", "abort") == 9


@pytest.mark.full
def test_a_request_names_an_adapter_by_its_model(tmp_path):
    from support.checkpoints.peft_adapters import write_adapter  # PEFT is slow to import.

    base = write_decoder(tmp_path / "base", head="ForCausalLM")
    twin = write_adapter(tmp_path / "adapter", tmp_path / "base")
    flags = ["--runner", "pooling", "--dtype", "float32", "--enable-lora"]
    with serve(tmp_path / "base", *flags, "--lora-modules", f"a={tmp_path}/adapter") as server:
        for name, oracle in (("m", base), ("a", twin)):
            reply = server.post(EMBEDDINGS, model=name, input="a cat" * 9, use_activation=False)
            wanted = hidden_states(oracle.model, list(b"a cat" * 9))[-1].tolist()
            assert reply["model"] == name
            assert reply["data"][0]["embedding"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.full
def test_chunked_processing_takes_the_weighted_mean_of_the_pieces(tmp_path):
    config = {"enable_chunked_processing": True, "max_embed_len": 200}
    with serve_embedder(tmp_path, "--pooler-config", json.dumps(config)) as server:
        short, found = embed(server, input=["a", LONG])
        assert [short] == embed(server, input="a")
        assert "length is 200 tokens" in refusal(server, EMBEDDINGS, input=LONG * 2)
        assert "length is 64 tokens" in refusal(server, "/score", text_1="a", text_2=LONG)
    pieces = tokens_of(LONG)[:CONTEXT], tokens_of(LONG)[CONTEXT:]
    total = sum(len(piece) * np.array(mean_vector(server.oracle, piece)) for piece in pieces)
    np.testing.assert_allclose(found, total / np.linalg.norm(total), atol=1e-5)
