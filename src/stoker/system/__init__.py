"""What a Stoker process arranges with the operating system: its streams and its limits."""
