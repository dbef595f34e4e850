"""The kernels that sample and score tokens."""
