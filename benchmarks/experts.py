"""Measures decoding speed with 4-bit routed experts in EXL3 and in int4, and all else in bf16.

The model gives only its shapes: the weights are random. The two formats take turns step by step.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from steps import Shape, make_chunks, time_step

from stoker.contract.settings import Settings
from stoker.worker.loop import Worker

INT4 = {"targets": [r"re:.*experts[.].*"], "weights": {"num_bits": 4, "group_size": 32}}
FORMATS = {
    "exl3": {"quant_method": "exl3", "bits": 4, "scope": "routed_experts_only"},
    "int4": {"quant_method": "compressed-tensors", "config_groups": {"experts": INT4}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    config = json.loads((parser.parse_args().model / "config.json").read_text())
    workers = {}
    for name, scheme in FORMATS.items():
        with TemporaryDirectory() as folder:
            stated = json.dumps(config | {"quantization_config": scheme})
            Path(folder, "config.json").write_text(stated)
            settings = Settings(model=folder, load_format="dummy", max_model_len=1024)
            workers[name] = Worker.alone(settings, Path(folder))

    shape = Shape(num_sequences=1, num_cached_tokens=0, num_new_tokens=1)
    chunks = make_chunks(workers["exl3"], shape)
    times: dict[str, list[float]] = {name: [] for name in workers}
    for _, (name, worker) in itertools.product(range(30), workers.items()):
        times[name] += time_step(worker, chunks, seconds=0)
    for name, seconds in times.items():
        print(f"{name}: {1 / statistics.median(seconds):.1f} tokens/s")


if __name__ == "__main__":
    main()
