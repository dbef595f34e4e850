"""`stoker bench`: makes prompts, sends them on a schedule, and reports throughput and latency."""
