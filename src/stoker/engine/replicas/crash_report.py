"""The text that is logged when a worker crashes or hangs."""

from stoker.contract.channel import StepShape
from stoker.engine.replicas.isolation import PROBE_ID

NUM_DETAILED_CHUNKS = 32  # the chunks of a step that get a line each


def crash_report(cause: str, step: StepShape, next_action: str) -> str:
    """Returns the report, which holds counts and positions but nothing of any prompt."""
    step_lines = _describe_step(step) if step else ["step: none was running"]
    return "\n  ".join([f"Worker crash: {cause}", *step_lines, f"next: {next_action}"])


def _describe_step(step: StepShape) -> list[str]:
    # One request may have a chunk in each of several steps in flight.
    num_requests = len({request_id for request_id, _, _ in step})
    total_tokens = sum(num_tokens for _, _, num_tokens in step)
    lines = [f"step: {total_tokens} token(s) of {num_requests} request(s)"]

    chunks = sorted(step, key=_size_and_position, reverse=True)
    for request_id, position, num_tokens in chunks[:NUM_DETAILED_CHUNKS]:
        name = "probe" if request_id == PROBE_ID else f"request {request_id}"
        lines.append(f"  {name}: {num_tokens} token(s) at position {position}")
    if rest := chunks[NUM_DETAILED_CHUNKS:]:
        entries = " ".join(f"{num_tokens}@{position}" for _, position, num_tokens in rest)
        lines.append(f"  others, as tokens@position: {entries}")
    return lines


def _size_and_position(chunk: tuple[int, int, int]) -> tuple[int, int]:
    """Orders chunks, since the largest prefills and the longest decodes say most about a crash."""
    _, position, num_tokens = chunk
    return num_tokens, position
