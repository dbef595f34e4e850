"""`stoker bench` and `stoker run-batch` on embedders and rerankers."""

import json

import pytest

from support.commands import stoker


def bench(server, line, **options):
    return stoker("bench", "--url", server.url, *line.split(), **options)


def test_bench_embeds_batches_of_the_length_that_was_asked_for(embedder, tmp_path):
    line = "--backend openai-embeddings --num-prompts 10 --random-batch-size 4 --input-len 42"
    printed = bench(embedder, f"{line} --result-filename r.json --plot p.svg", cwd=tmp_path).stdout
    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["completed"], result["total_input_sequences"]) == (3, 10)
    assert result["total_input_tokens"] == 10 * 42
    assert result["input_sequence_throughput"] == pytest.approx(10 / result["duration"])
    assert "Inputs/s" in printed and "first token" not in printed
    assert "Inputs/s" in (tmp_path / "p.svg").read_text()


def test_bench_reranks_pairs_of_the_length_that_was_asked_for(reranker):
    line = "--backend vllm-rerank --dataset-name random-rerank --endpoint /v1/rerank --json"
    line += " --num-prompts 6 --random-batch-size 3 --random-input-len 43"
    result = json.loads(bench(reranker, line).stdout)
    assert (result["completed"], result["total_input_sequences"]) == (2, 6)
    assert result["total_input_tokens"] == 6 * 43


@pytest.mark.full
@pytest.mark.parametrize("words", ["--backend openai-embeddings-chat", "--endpoint /pooling"])
def test_bench_reads_inputs_from_a_file(embedder, tmp_path, words):
    path = tmp_path / "inputs.jsonl"
    path.write_text('{"prompt": "a"}\n{"body": {"input": ["b", "c"]}}\n')
    result = json.loads(bench(embedder, f"{words} --dataset-path {path} --json").stdout)
    assert (result["completed"], result["total_input_sequences"]) == (2, 3)


def test_run_batch_answers_each_pooling_route(embedder, tmp_path):
    requests = [
        ("/v1/embeddings", {"input": "a", "encoding_format": "base64"}),
        ("/v1/score", {"text_1": "a", "text_2": ["b", "c"]}),
        ("/rerank", {"query": "a", "documents": ["b", "c"]}),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}),
    ]
    lines = [
        json.dumps({"custom_id": index, "url": url, "body": body})
        for index, (url, body) in enumerate(requests)
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    stoker("run-batch", "-i", source, "-o", output, "--url", embedder.url)
    *answers, refused = map(json.loads, output.read_text().splitlines())
    for (url, body), answer, rows in zip(
        requests, answers, ["data", "data", "results"], strict=False
    ):
        assert answer["response"]["body"][rows] == embedder.post(url, **body)[rows]
    assert "float or base64" in refused["error"]["message"]
