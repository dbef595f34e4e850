"""Starts workers in the test's own process with a weight cache, and looks into its folder."""

import threading
from pathlib import Path

import torch

from stoker import SamplingParams
from stoker.contract.messages import RankInfo
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.parallel.control import ControlChannel
from stoker.weights.cache.folder import WEIGHTS_FILE, CacheFolder
from stoker.worker.loop import Worker
from stoker.worker.startup.startup import start_rank
from support.checkpoints.tiny import QWEN_MOE, write_model
from support.worker.in_process import Replies

PARAMS = SamplingParams(max_tokens=4, logprobs=2)


def write_moe(folder, **changes):
    write_model(folder, "qwen3_moe", dtype=torch.bfloat16, **QWEN_MOE | changes)
    return folder


class Started(Progress):
    """A worker, with what it has said of the cache. Without a `cache` folder it has none."""

    def __init__(self, model, cache=None, *, replicas=1, wait=True, **settings):
        self.news = []
        settings = Settings(model=str(model), weight_cache_dir=cache, max_model_len=128, **settings)
        files = resolve(settings, needs_tokenizer=False)
        control = ControlChannel(RankInfo(starting=replicas, num_local_ranks=1), 1)
        self.worker = Worker(start_rank(settings, files, lambda news: None, control, self))
        if wait:
            finish_writing()

    def tell(self, news):
        self.news.append(news)

    @property
    def verbs(self):
        """The first word of each line for the log, or "warning". "writing" is left out."""
        lines = [each for each in self.news if each.writers != 1]
        return ["warning" if each.is_warning else each.text.split()[0] for each in lines]

    @property
    def bits(self):
        self.worker.scheduler.cache.reset()
        return Replies(self.worker, [list(range(30, 50))], [PARAMS]).bits


def finish_writing():
    for thread in threading.enumerate():
        if thread.name == "stoker-weights":
            thread.join()


def entries(cache):
    return [entry.path for entry in CacheFolder(str(cache)).entries()]


def mapped_entries(cache, pid="self"):
    maps = Path(f"/proc/{pid}/maps").read_text()
    return {path for path in entries(cache) if f"{path / WEIGHTS_FILE}\n" in maps}
