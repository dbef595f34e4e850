"""vLLM's counters and periodic log line for speculative decoding."""

import time

from prometheus_client import CollectorRegistry, Counter

from stoker.contract.messages import Report
from stoker.contract.speculation import Speculation


class DraftMetrics:
    def __init__(
        self, registry: CollectorRegistry, labels: dict[str, str], speculation: Speculation
    ) -> None:
        def counter(name: str, help_text: str, *extra_labels: str) -> Counter:
            name = f"vllm:spec_decode_num_{name}"
            return Counter(name, help_text, [*labels, *extra_labels], registry=registry)

        self._drafts = counter("drafts", "Drafts verified.").labels(**labels)
        self._drafted = counter("draft_tokens", "Tokens in those drafts.").labels(**labels)
        self._accepted = counter("accepted_tokens", "Drafted tokens accepted.").labels(**labels)
        per_position = counter(
            "accepted_tokens_per_pos", "The same, by place in the draft.", "position"
        )
        positions = range(speculation.num_speculative_tokens)
        self._accepted_at = [
            per_position.labels(**labels, position=position) for position in positions
        ]
        self._start_period()

    def record_step(self, report: Report) -> None:
        for output in report.outputs:
            if output.drafted:
                accepted = len(output.tokens) - 1  # The last token is the target model's own.
                self._drafts.inc()
                self._drafted.inc(output.drafted)
                self._accepted.inc(accepted)
                for counter in self._accepted_at[:accepted]:
                    counter.inc()
                self._period_drafted += output.drafted
                self._period_drafts_by_accepted[accepted] += 1

    def take_log_line(self) -> str | None:
        """Ends the period and returns its line, or None if it had no drafts."""
        seconds = time.monotonic() - self._period_start
        drafts_by_accepted = self._period_drafts_by_accepted
        drafts = sum(drafts_by_accepted)
        drafted = self._period_drafted
        self._start_period()
        if not drafts:
            return None
        accepted_per_position = [
            sum(drafts_by_accepted[length:]) for length in range(1, len(drafts_by_accepted))
        ]
        accepted = sum(accepted_per_position)
        rates = ", ".join(f"{count / drafts:.3f}" for count in accepted_per_position)
        return (
            f"SpecDecoding metrics: Mean acceptance length: {1 + accepted / drafts:.2f}, "
            f"Accepted throughput: {accepted / seconds:.2f} tokens/s, "
            f"Drafted throughput: {drafted / seconds:.2f} tokens/s, "
            f"Accepted: {accepted} tokens, Drafted: {drafted} tokens, "
            f"Per-position acceptance rate: {rates}, "
            f"Avg Draft acceptance rate: {100 * accepted / drafted:.1f}%"
        )

    def _start_period(self) -> None:
        self._period_start = time.monotonic()
        self._period_drafted = 0
        # Item `k` counts the drafts of which exactly `k` tokens were accepted.
        self._period_drafts_by_accepted = [0] * (1 + len(self._accepted_at))
