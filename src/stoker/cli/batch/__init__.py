"""`stoker run-batch`."""
