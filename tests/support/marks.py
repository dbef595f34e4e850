"""Marks that many test files share."""

import pytest

from support.kernels.triton_backend import ON_GPU

needs_fake_gpu = pytest.mark.skipif(ON_GPU, reason="it stands in for a GPU")


def full(*values):
    """A parameter case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)
