"""vLLM's counters and periodic log line for speculative decoding."""

import time

from prometheus_client import CollectorRegistry, Counter

from stoker.contract.messages import Report
from stoker.contract.speculation import Speculation


class DraftMetrics:
    def __init__(
        self, registry: CollectorRegistry, labels: dict[str, str], speculation: Speculation
    ) -> None:
        def family(name: str, about: str, *more: str) -> Counter:
            name = f"vllm:spec_decode_num_{name}"
            return Counter(name, about, [*labels, *more], registry=registry)

        self._drafts = family("drafts", "Drafts verified.").labels(**labels)
        self._drafted = family("draft_tokens", "Tokens in those drafts.").labels(**labels)
        self._accepted = family("accepted_tokens", "Drafted tokens accepted.").labels(**labels)
        placed = family("accepted_tokens_per_pos", "The same, by place in the draft.", "position")
        places = range(speculation.num_speculative_tokens)
        self._accepted_at = [placed.labels(**labels, position=place) for place in places]
        self._start_period()

    def stepped(self, report: Report) -> None:
        for output in report.outputs:
            if output.drafted:
                accepted = len(output.tokens) - 1
                self._drafts.inc()
                self._drafted.inc(output.drafted)
                self._accepted.inc(accepted)
                for counter in self._accepted_at[:accepted]:
                    counter.inc()
                self._period_drafted += output.drafted
                self._period_drafts[accepted] += 1

    def log_line(self) -> str | None:
        """The period since the last call, if it had drafts."""
        seconds, counts = time.monotonic() - self._period_start, self._period_drafts
        drafts, drafted = sum(counts), self._period_drafted
        self._start_period()
        if not drafts:
            return None
        reached = [sum(counts[place:]) for place in range(1, len(counts))]
        accepted = sum(reached)
        return (
            f"SpecDecoding metrics: Mean acceptance length: {1 + accepted / drafts:.2f}, "
            f"Accepted throughput: {accepted / seconds:.2f} tokens/s, "
            f"Drafted throughput: {drafted / seconds:.2f} tokens/s, "
            f"Accepted: {accepted} tokens, Drafted: {drafted} tokens, "
            f"Per-position acceptance rate: {', '.join(f'{n / drafts:.3f}' for n in reached)}, "
            f"Avg Draft acceptance rate: {100 * accepted / drafted:.1f}%"
        )

    def _start_period(self) -> None:
        self._period_start, self._period_drafted = time.monotonic(), 0
        self._period_drafts = [0] * (1 + len(self._accepted_at))  # by tokens accepted
