"""What Stoker knows about the flags of vLLM that it does not have."""
