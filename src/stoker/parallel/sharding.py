"""Which part of a model one rank holds, and whether the model can be divided that way."""

import math
from collections.abc import Callable, Sequence

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.parallel.group import Group


class Sharding:
    """One rank's place in tensor, context, expert and pipeline parallelism.

    Ranks are numbered stage by stage. Layers ask for their shares while the model is declared.
    Asking never fails, but records a rule, so that `check` can name the sizes that suit the whole
    model. `what` names the divided things in that message.
    """

    def __init__(self, settings: Settings | None = None, rank: int = 0) -> None:
        settings = settings or Settings(model="")
        size = settings.tensor_parallel_size
        context_size = settings.decode_context_parallel_size
        self.rank = rank
        self.tensor = Group(rank % size, size)  # the ranks of one pipeline stage
        # Neighbouring ranks that have the same KV heads, and divide the cached tokens among them.
        self.context = Group(rank % context_size, context_size)
        self.stage = rank // size
        self.stages = settings.pipeline_parallel_size
        self.whole_experts = settings.enable_expert_parallel  # or else a slice of every expert
        self.all_to_all = settings.dcp_comm_backend == "a2a"
        # For each thing that is divided, a test of whether a tensor-parallel size suits it.
        self._rules: dict[str, Callable[[int], bool]] = {}
        self._cached_heads = 0  # the least common multiple of the layers' numbers of KV heads
        self._max_stages = 1

    def share(self, count: int, what: str = "", unit: int = 1) -> range:
        """Returns this rank's equal part of `count` things, which must be a multiple of `unit`."""
        if what:
            what = f"{count} {what}"
            if unit > 1:
                what += f" in quantisation groups of {unit}"
            self._rules[what] = lambda size: size == 1 or count % (size * unit) == 0
        per_rank = max(1, count // self.tensor.size)
        first = self.tensor.rank * count // self.tensor.size
        return range(first, first + per_rank)

    def about_share(self, count: int, what: str) -> range:
        """Returns this rank's part of `count` things. The parts may differ in size by one."""
        self._rules[f"{count} {what}"] = lambda size: size <= count
        rank = self.tensor.rank
        size = self.tensor.size
        return range(rank * count // size, (rank + 1) * count // size)

    def padded_share(self, count: int, what: str) -> range:
        """Returns this rank's part as if `count` were padded to divide evenly, less the padding."""
        self._rules[f"{count} {what}"] = lambda size: (size - 1) * -(-count // size) < count
        per_rank = -(-count // self.tensor.size)
        return range(count)[self.tensor.rank * per_rank :][:per_rank]

    def replicated_share(self, count: int, what: str) -> range:
        """Returns this rank's equal part. With fewer things than ranks, neighbours share one."""
        self._rules[f"{count} {what}"] = lambda size: count % size == 0 or size % count == 0
        return self.share(count)

    def cached_heads(self, heads: int) -> range:
        """Returns this rank's KV heads. With fewer heads than ranks, neighbours replicate one."""
        self._cached_heads = math.lcm(self._cached_heads or 1, heads)
        return self.replicated_share(heads, "KV heads")

    def layers(self, count: int, starts: Sequence[int]) -> range:
        """Returns this stage's layers. A stage may begin only at one of `starts`.

        The first stage gets the fewest, since it also has the embedding table and the LM head.
        """
        self._max_stages = len(starts)
        bounds = [starts[stage * len(starts) // self.stages] for stage in range(self.stages)]
        return range(bounds[self.stage], [*bounds, count][self.stage + 1])

    def check(self) -> None:
        """Raises if the parallel sizes do not suit the declared model, and names those that do."""
        size = self.tensor.size
        rules = self._rules
        if faults := [what for what, accepts in rules.items() if not accepts(size)]:
            sizes = [
                other
                for other in range(1, 129)
                if all(accepts(other) for accepts in rules.values())
            ]
            raise StartupError(
                f"--tensor-parallel-size {size} cannot divide the model's {', '.join(faults)}; "
                f"these sizes work: {_listed(sizes)}"
            )
        copies = max(1, size // (self._cached_heads or size))
        if copies % self.context.size:
            sizes = [other for other in range(1, copies + 1) if copies % other == 0]
            raise StartupError(
                f"--decode-context-parallel-size {self.context.size} must divide the number of "
                f"ranks that would hold the same cache, which is {copies} with "
                f"{self._cached_heads} KV head(s) on {size} ranks; "
                f"these sizes work: {_listed(sizes)}"
            )
        if self.stages > self._max_stages:
            raise StartupError(
                f"--pipeline-parallel-size {self.stages} is more than the model's layers allow; "
                f"sizes up to {self._max_stages} work"
            )


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
