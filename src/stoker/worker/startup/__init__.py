"""Takes one rank from a checkpoint's headers to a model that is ready to run."""
