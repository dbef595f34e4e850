"""Every family that is both served and converted can be served from its GGUF."""

import re

import pytest

from stoker.models.gguf.registry import known_families
from stoker.models.registry import architectures
from support.files import ROOT
from support.gguf.llama_cpp import checkout_on_path


@pytest.mark.full
def test_every_served_class_that_llama_cpp_converts_has_a_family():
    with checkout_on_path():
        import gguf
        from conversion import TEXT_MODEL_MAP, get_model_class

        served = [each.name for each in architectures() if each.name in TEXT_MODEL_MAP]
        converted = {gguf.MODEL_ARCH_NAMES[get_model_class(name).model_arch] for name in served}
    assert len(converted) > 30
    assert converted <= dict(known_families()).keys()


def test_the_manual_lists_every_family():
    page = (ROOT / "docs/gguf.md").read_text()
    first_cells = re.findall(r"^\| (`.*?) \|", page.partition("## Families")[2], re.MULTILINE)
    assert dict(known_families()).keys() <= set(re.findall("`(.*?)`", " ".join(first_cells)))
