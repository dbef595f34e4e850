"""Records the calls that a model makes, and makes inputs to run them on."""
