"""`stoker bench`: prompts, the load that sends them, and the report."""
