"""Attention over page tables that begin with the same pages, which a backend may read once."""

import pytest

from support.kernels.comparison import agree
from support.kernels.shared_prefixes import FAMILIES, attend_to_family


@pytest.mark.parametrize("name", FAMILIES)
def test_sequences_that_share_pages(ops, name):
    agree(ops, lambda ops: attend_to_family(ops, FAMILIES[name]))
