"""One rank's place in a model's layout, and whether the model can be divided that way."""

from collections.abc import Callable, Sequence

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.parallel.group import Group


class Sharding:
    """Ranks are numbered stage by stage. Asking for a share never fails: it notes a rule, so that
    `check` can name the sizes that suit the whole model."""

    def __init__(self, settings: Settings | None = None, rank: int = 0) -> None:
        settings = settings or Settings(model="")
        size, sharers = settings.tensor_parallel_size, settings.decode_context_parallel_size
        self.rank = rank
        self.tensor = Group(rank % size, size)  # the ranks of one stage
        self.context = Group(rank % sharers, sharers)  # neighbours that would hold the same cache
        self.stage, self.stages = rank // size, settings.pipeline_parallel_size
        self.whole_experts = settings.enable_expert_parallel
        self.all_to_all = settings.dcp_comm_backend == "a2a"
        self._rules: dict[str, Callable[[int], bool]] = {}  # what must be divided; which sizes can
        self._cached_heads = 0
        self._most_stages = 1

    def share(self, count: int, what: str = "", unit: int = 1) -> range:
        """An equal part of `count` things, which has to be a multiple of `unit`."""
        if what:
            what = f"{count} {what}" + f" in quantisation groups of {unit}" * (unit > 1)
            self._rules[what] = lambda size: size == 1 or count % (size * unit) == 0
        each = max(1, count // self.tensor.size)
        first = self.tensor.rank * count // self.tensor.size
        return range(first, first + each)

    def about_share(self, count: int, what: str) -> range:
        """A part that may be one more or less than another rank's."""
        self._rules[f"{count} {what}"] = lambda size: size <= count
        rank, size = self.tensor.rank, self.tensor.size
        return range(rank * count // size, (rank + 1) * count // size)

    def padded_share(self, count: int, what: str) -> range:
        """A part as if `count` were rounded up to divide evenly, less what is past the end."""
        self._rules[f"{count} {what}"] = lambda size: (size - 1) * -(-count // size) < count
        each = -(-count // self.tensor.size)
        return range(count)[self.tensor.rank * each :][:each]

    def cached_heads(self, heads: int) -> range:
        """With fewer of these than ranks, neighbours hold the same one."""
        self._rules[f"{heads} KV heads"] = lambda size: heads % size == 0 or size % heads == 0
        self._cached_heads = heads
        return self.share(heads)

    def layers(self, count: int, starts: Sequence[int]) -> range:
        """This stage's. A stage begins at one of `starts`; the first, which also has the table and
        the head, gets the fewest."""
        self._most_stages = len(starts)
        bounds = [starts[stage * len(starts) // self.stages] for stage in range(self.stages)]
        return range(bounds[self.stage], [*bounds, count][self.stage + 1])

    def check(self) -> None:
        size, rules = self.tensor.size, self._rules
        if faults := [what for what, suits in rules.items() if not suits(size)]:
            sizes = [n for n in range(1, 129) if all(suits(n) for suits in rules.values())]
            raise StartupError(
                f"--tensor-parallel-size {size} cannot divide the model's {', '.join(faults)}; "
                f"these sizes work: {_listed(sizes)}"
            )
        copies = max(1, size // (self._cached_heads or size))
        if copies % self.context.size:
            sizes = [n for n in range(1, copies + 1) if copies % n == 0]
            raise StartupError(
                f"--decode-context-parallel-size {self.context.size} must divide the number of "
                f"ranks that would hold the same cache, which is {copies} with "
                f"{self._cached_heads} KV head(s) on {size} ranks; "
                f"these sizes work: {_listed(sizes)}"
            )
        if self.stages > self._most_stages:
            raise StartupError(
                f"--pipeline-parallel-size {self.stages} is more than the model's layers allow; "
                f"sizes up to {self._most_stages} work"
            )


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
