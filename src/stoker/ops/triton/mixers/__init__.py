"""The kernels that mix a sequence's tokens: attention and recurrences."""
