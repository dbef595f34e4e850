"""Measures a stream's longest gap while another request's image is encoded, in this process.

The model has Qwen3-VL-2B's widths, random weights and a few of its layers. The gap is given in
ordinary steps of prefill, each of which fills the token budget with text.

python benchmarks/image_gap.py --side 1536
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from stoker.contract.messages import Abort, ImageTile, Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.worker.loop import Worker

VOCAB_SIZE = 16384
TOKEN_SIDE = 32  # in pixels
STREAM_ID = 0
PROMPT_ID = 1


def write_config(folder: Path, *, num_layers: int, num_blocks: int, side: int) -> None:
    text = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": num_layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    }
    tower = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "depth": num_blocks,
        "num_heads": 16,
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": [0],
    }
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    processor = {"min_pixels": 1, "max_pixels": side * side}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def submit(
    worker: Worker, request_id: int, length: int, *, max_tokens: int, tiles: list[ImageTile]
) -> None:
    request = Request(
        id=request_id,
        tokens=random.choices(range(VOCAB_SIZE), k=length),
        prompt_length=length,
        params=SamplingParams(temperature=0, max_tokens=max_tokens),
        seed=0,
        stop_tokens=[],
        image_tiles=tiles,
    )
    worker.handle(Submit(request))


def time_prefill_step(worker: Worker) -> float:
    """Returns the median seconds of three full steps, after one that warms up."""
    times = []
    for _ in range(4):
        submit(worker, PROMPT_ID, worker.settings.token_budget, max_tokens=1, tiles=[])
        began = time.perf_counter()
        while not worker.is_idle:
            worker.run(worker.schedule())
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def time_gaps(worker: Worker, tile: ImageTile) -> tuple[list[float], list[float]]:
    """Returns a stream's gaps while the tile is encoded, and then while its prompt is computed."""
    submit(worker, STREAM_ID, 8, max_tokens=worker.settings.max_model_len or 0, tiles=[])
    while not worker.run(worker.schedule()).outputs:
        pass
    submit(worker, PROMPT_ID, tile.end + 8, max_tokens=1, tiles=[tile])
    while_encoding: list[float] = []
    while_prefilling: list[float] = []
    gaps = while_encoding
    last_token_at = time.perf_counter()
    is_answered = False
    while not is_answered:
        report = worker.run(worker.schedule())
        if report.admitted:
            gaps = while_prefilling
        if any(output.id == STREAM_ID for output in report.outputs):
            gaps.append(time.perf_counter() - last_token_at)
            last_token_at += gaps[-1]
        is_answered = any(output.id == PROMPT_ID for output in report.outputs)
    worker.handle(Abort([STREAM_ID]))
    return while_encoding, while_prefilling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1536, help="of the square image, in pixels")
    parser.add_argument("--layers", type=int, default=4, help="of the language model's 28")
    parser.add_argument("--blocks", type=int, default=4, help="of the tower's 24")
    parser.add_argument("--max-num-batched-tokens", type=int)
    parser.add_argument("--quantization", default="auto")
    args = parser.parse_args()

    side = max(1, args.side // TOKEN_SIDE) * TOKEN_SIDE
    num_tokens = (side // TOKEN_SIDE) ** 2
    pixels = random.randbytes(3 * side * side)
    tile = ImageTile(start=8, tokens=num_tokens, height=side, width=side, pixels=pixels, digest=b"")
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), num_layers=args.layers, num_blocks=args.blocks, side=side)
        settings = Settings(
            model=folder,
            load_format="dummy",
            quantization=args.quantization,
            max_num_batched_tokens=args.max_num_batched_tokens,
            max_model_len=num_tokens + 8192,
        )
        worker = Worker.alone(settings, resolve(settings, needs_tokenizer=False))

    step = time_prefill_step(worker)
    print(f"{worker.ops.description}; an image of {num_tokens} tokens")
    print(f"A prefill step of {worker.settings.token_budget} tokens takes {1e3 * step:.0f} ms.")
    print(f"{'':12}{'seconds':>9}{'gaps':>6}{'longest ms':>12}{'in steps':>10}")
    for name, gaps in zip(("encoding", "prefilling"), time_gaps(worker, tile), strict=True):
        longest = max(gaps, default=0.0)
        print(f"{name:12}{sum(gaps):9.2f}{len(gaps):6}{1e3 * longest:12.0f}{longest / step:10.2f}")


if __name__ == "__main__":
    main()
