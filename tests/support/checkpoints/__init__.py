"""Random checkpoints in every layout and format, and transformers as their oracle."""
