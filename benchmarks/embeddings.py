"""Compares Stoker's embeddings over HTTP with sentence-transformers' and ONNX Runtime's in process.

Every contender turns the same texts into an array of vectors, tokenising included. The texts are
runs of the manual's prose, whose lengths are spread evenly on a logarithmic scale. A trial first
finds each peer's fastest setting. Then all take turns, so that they see the same noise, and a ratio
is the median of the rounds' ratios. Flags that are not listed here go to `stoker serve`.

The peers are in the extra `test-full`.
"""

import argparse
import base64
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from launch import launch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
MANUAL = Path(__file__).resolve().parent.parent / "docs"
FEWEST_WORDS = 4
LIKE_ACCURACY = 0.999  # the lowest cosine to sentence-transformers in fp32 that a ratio accepts
SETTLE_SECONDS = 0.25  # so that the last contender's threads have stopped spinning

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


class Contender(NamedTuple):
    name: str
    setting: str
    embed: Embed


def mixed_texts(count: int, most_words: int) -> list[str]:
    """Returns the same texts in every run. Tables, headings and blocks of code are left out."""
    pages = "\n".join(path.read_text(encoding="utf-8") for path in sorted(MANUAL.glob("*.md")))
    words = re.sub(r"```(?s:.*?)```|^[|#].*|\]\(.*?\)|[`*\[]", "", pages, flags=re.M).split()
    random = np.random.default_rng(0)
    lengths = random.permutation(np.geomspace(FEWEST_WORDS, most_words, count).round().astype(int))
    starts = random.integers(0, len(words) - most_words, count)
    return [
        " ".join(words[start : start + length])
        for start, length in zip(starts, lengths, strict=True)
    ]


def over_http(http: httpx2.Client, args: argparse.Namespace, texts: list[str]) -> Vectors:
    """Sends the texts as they come, unsorted. It asks for base64, as OpenAI's client does."""

    def post(first: int) -> bytes:
        body = {
            "model": args.model,
            "input": texts[first : first + args.request_size],
            "encoding_format": "base64",
            "truncate_prompt_tokens": -1,
        }
        rows = http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
        return b"".join(base64.b64decode(row["embedding"]) for row in rows)

    with ThreadPoolExecutor(args.concurrency) as clients:
        data = b"".join(clients.map(post, range(0, len(texts), args.request_size)))
    return np.frombuffer(data, np.float32).reshape(len(texts), -1)


def sentence_transformers_settings(model: Any, batch_sizes: list[int]) -> list[Contender]:
    """The library sorts the texts by length itself, and torch gives every core a thread."""
    name = f"sentence-transformers, {str(model.dtype).removeprefix('torch.')}"
    return [
        Contender(name, f"batches of {size}", partial(model.encode, batch_size=size))
        for size in batch_sizes
    ]


class OnnxEmbedder:
    """Runs an exported encoder on batches that are sorted by their number of tokens.

    The cores either share each batch, or take a batch each, which is `streams` at once.
    """

    def __init__(self, path: str, reference: Any, streams: int) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = torch.get_num_threads() // streams
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._streams = streams
        self._tokenizer = Tokenizer.from_str(reference.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(reference.max_seq_length)
        self._takes_first_token = reference[1].get_config_dict()["pooling_mode"] == "cls"

    def embed(self, batch_size: int, texts: list[str]) -> Vectors:
        inputs = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(tokens) for tokens in inputs])
        batches = [
            [inputs[index] for index in order[first : first + batch_size]]
            for first in range(0, len(order), batch_size)
        ]
        with ThreadPoolExecutor(self._streams) as streams:
            vectors: Vectors = np.concatenate(list(streams.map(self._run, batches)))
        return vectors[np.argsort(order)]

    def _run(self, batch: list[list[int]]) -> Vectors:
        ids = np.zeros((len(batch), len(batch[0])), np.int64)
        mask = np.zeros_like(ids)
        for row, tokens in enumerate(batch):
            ids[row, : len(tokens)] = tokens
            mask[row, : len(tokens)] = 1
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        feed = {each.name: offered[each.name] for each in self._session.get_inputs()}
        hidden = self._session.run(None, feed)[0]
        if self._takes_first_token:
            return normalised(hidden[:, 0])
        return normalised((mask[:, None].astype(np.float32) @ hidden)[:, 0])


def onnx_settings(path: str, reference: Any, batch_sizes: list[int]) -> list[Contender]:
    settings = []
    for streams in sorted({1, torch.get_num_threads()}):
        embedder = OnnxEmbedder(path, reference, streams)
        for size in batch_sizes:
            setting = f"batches of {size}, {streams} at once"
            name = f"ONNX Runtime, {Path(path).name}"
            settings.append(Contender(name, setting, partial(embedder.embed, size)))
    return settings


def normalised(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def rate(contender: Contender, texts: list[str]) -> float:
    """Returns embeddings per second."""
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    contender.embed(texts)
    return len(texts) / (time.perf_counter() - start)


def fastest(settings: list[Contender], texts: list[str], trials: int) -> Contender:
    """Returns the setting with the best of its trials, in which the settings take turns."""
    if len(settings) == 1:
        return settings[0]
    rates = np.max([[rate(each, texts) for each in settings] for _ in range(trials)], axis=0)
    for each, best in zip(settings, rates, strict=True):
        print(f"Trial of {each.name}, {each.setting}: {best:.0f} a second", flush=True)
    return settings[int(rates.argmax())]


def compare(contenders: list[Contender], texts: list[str], want: Vectors, rounds: int) -> None:
    """Prints a Markdown table, with the first contender's ratio to each of the others."""
    cosines = [(normalised(each.embed(texts)) * want).sum(axis=1).min() for each in contenders]
    rates = np.array([[rate(each, texts) for each in contenders] for _ in range(rounds)]).T
    print("| Contender | Setting | Embeddings/s | Lowest cosine | Stoker's ratio | Its range |")
    print("|---" * 6 + "|")
    for each, own, cosine in zip(contenders, rates, cosines, strict=True):
        ratios = rates[0] / own
        cells = [each.name, each.setting, f"{statistics.median(own):.0f}", f"{cosine:.6f}"]
        if each is contenders[0]:
            cells += ["", ""]
        elif min(cosine, cosines[0]) < LIKE_ACCURACY:
            cells += ["not alike in accuracy", ""]
        else:
            cells += [f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", nargs="?", default=MINILM)
    parser.add_argument("--onnx", nargs="*", help="ONNX files of the model; MiniLM's is downloaded")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--most-words", type=int, default=200, help="in the longest text")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--trials", type=int, default=2, help="of each setting of a peer")
    parser.add_argument("--torch-batches", type=int, nargs="+", default=[4, 8, 16, 32, 64])
    parser.add_argument("--onnx-batches", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--torch-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--request-size", type=int, default=32, help="texts in a request to Stoker")
    parser.add_argument("--concurrency", type=int, default=4, help="requests to Stoker at once")
    args, flags = parser.parse_known_args()
    onnxruntime.disable_telemetry_events()
    if args.onnx is None:
        args.onnx = (
            [hf_hub_download(MINILM_ONNX, "onnx/model.onnx")] if args.model == MINILM else []
        )

    def load(dtype: str) -> Any:
        return SentenceTransformer(args.model, device="cpu", model_kwargs={"dtype": dtype})

    texts = mixed_texts(args.texts, args.most_words)
    reference = load("float32")
    lengths = [len(tokens) for tokens in reference.tokenizer(texts, truncation=True)["input_ids"]]
    print(
        f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, "
        f"{statistics.mean(lengths):.0f} on average"
    )
    want = normalised(reference.encode(texts))
    peers = [
        sentence_transformers_settings(load(each), args.torch_batches) for each in args.torch_dtypes
    ]
    peers += [onnx_settings(path, reference, args.onnx_batches) for path in args.onnx]
    best = [fastest(settings, texts, args.trials) for settings in peers]
    # The rounds repeat their texts, which a decoder would otherwise find in its cache.
    with launch(args.model, "--no-enable-prefix-caching", *flags) as (http, _):
        setting = f"requests of {args.request_size}, {args.concurrency} at once"
        stoker = Contender("Stoker, over HTTP", setting, partial(over_http, http, args))
        compare([stoker, *best], texts, want, args.rounds)


if __name__ == "__main__":
    main()
