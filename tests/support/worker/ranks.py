"""Runs all the ranks of a model as threads of the test's own process."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

from stoker.contract.messages import RankInfo
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.parallel.control import ControlChannel
from stoker.worker.loop import Worker
from stoker.worker.startup.startup import start_rank

SETTING_NAMES = {
    "tp": "tensor_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pp": "pipeline_parallel_size",
    "merge": "dcp_comm_backend",
}
DIVISIBLE_QWEN = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "num_key_value_heads": 1}
DIVISIBLE_GLM = {"num_attention_heads": 4, "num_key_value_heads": 4, "n_routed_experts": 7}
DIVISIBLE_GLM |= {"linear_attn_config": {"num_heads": 4, "head_dim": 8}}


def parallel_settings(text):
    """From words like `tp=2 ep`."""
    pairs = [word.partition("=") for word in text.split()]
    return {SETTING_NAMES.get(k, k): int(v) if v.isdecimal() else v or True for k, _, v in pairs}


@contextlib.contextmanager
def ranks_in_threads(folder, **changes):
    """Yields rank 0's worker, and then the other ranks. Threads start faster than processes."""
    settings = Settings(model=str(folder), **changes)
    files = resolve(settings, needs_tokenizer=False)
    with tempfile.TemporaryDirectory() as private, ThreadPoolExecutor(settings.ranks) as threads:

        def start(index):
            control = ControlChannel(RankInfo(index, f"{private}/control", b"key"), settings.ranks)
            rank = start_rank(settings, files, lambda news: None, control, Progress())
            if index == 0:
                return Worker(rank), control
            threads.submit(rank.executor.follow)
            return rank, control

        started = list(threads.map(start, range(settings.ranks)))
        try:
            yield [rank for rank, _ in started]
        finally:
            started[0][1].close()
