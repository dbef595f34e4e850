"""Mixed traffic on loopback, with a small cache and a worker that keeps being killed.

    python tests/soak.py [--model MODEL] [--requests 5000] [--kills 50]

Every well-formed reply must equal an undisturbed server's. Without --model, it makes a tiny hybrid.
Then the heavy inputs of benchmarks/heavy.py go to a model of their own, among the same traffic.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from stoker.system.limits import allow_many_files
from support.checkpoints.tiny import write_hybrid
from support.files import ROOT
from support.http.server import in_flight, restarts, serve
from support.processes import mebibytes, wait_for, worker_pids
from support.soak import said, soak, well_formed

sys.path.append(str(ROOT / "benchmarks"))
import heavy
import heavy_model

HEAVY_AT_ONCE = 2
HEAVY_KEPT_MIB = 100  # that the front may hold after all the heavy inputs


def soak_heavy(inputs, seed=0):
    """Sends each input among well-formed requests, and kills the worker once for each."""
    rng, seen = random.Random(seed), Counter()
    kinds = [well_formed(rng) for _ in range(20)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        heavy_model.write_model(folder)
        command = sys.executable, *heavy.WITH_SLOW_RESOLVER
        server = stack.enter_context(serve(folder, *heavy_model.FLAGS, command=command))
        pool = stack.enter_context(ThreadPoolExecutor(HEAVY_AT_ONCE))
        front, expected = server.process.pid, [said(server, *kind) for kind in kinds]
        assert all(reply["status"] == [200] and "error" not in reply for reply in expected)
        rest = mebibytes(front)

        def compare():
            kind = rng.randrange(len(kinds))
            assert said(server, *kinds[kind]) == expected[kind], kinds[kind]
            seen["same beside heavy inputs"] += 1

        for kills, (name, send_one, outcomes) in enumerate(inputs, 1):
            numbers = rng.sample(range(8), HEAVY_AT_ONCE)
            sent = [pool.submit(send_one, server.port, number) for number in numbers]
            for _ in range(rng.randint(1, 5)):
                compare()
            os.kill(*worker_pids(front), signal.SIGKILL)
            wait_for(lambda kills=kills: server.log.count("Restarted in") == kills)
            while wait(sent, 0.1).not_done:
                compare()
            replies = [each.result() for each in sent]
            assert {*replies} <= outcomes, (name, replies)
            seen["heavy inputs"] += len(replies)
        wait_for(lambda: in_flight(server) == server.metric("kv_cache_usage_perc") == 0)
        wait_for(lambda: mebibytes(front) - rest < HEAVY_KEPT_MIB)
        assert restarts(server) == len(inputs) and "Traceback" not in server.log, server.log[-3000:]
        return {**seen, "front MiB, before and after them": (rest, mebibytes(front))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    for name, default in (("requests", 5000), ("kills", 50), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            write_hybrid(Path(folder), "tiny-qwen3-next")
        for name, value in soak(args.model or folder, args.requests, args.kills, args.seed).items():
            print(f"{name}: {value}")
    allow_many_files()
    for name, value in soak_heavy(heavy.INPUTS, args.seed).items():
        print(f"{name}: {value}")
