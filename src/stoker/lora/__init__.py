"""LoRA adapters as the front knows them: their requests, their configs and their files."""
