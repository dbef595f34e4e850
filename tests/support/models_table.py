"""Makes the table of docs/models.md from the registry, and from the tests on published weights."""

import importlib
import pkgutil
import re

from stoker.models import families
from stoker.models.config import ModelConfig
from support.checkpoints.encoders import PUBLISHED_ENCODERS
from support.checkpoints.families import FAMILIES
from support.files import ROOT, SMOLVLM

MODELS_PAGE = ROOT / "docs/models.md"
HEADER = "| Family | `architectures` | Images | MTP | Real weights that match transformers |\n"
# By `model_type`. tests/models/test_vision.py checks SmolVLM.
PUBLISHED = {each.name: each.published for each in FAMILIES if each.published}
PUBLISHED["idefics3"] = SMOLVLM
PUBLISHED |= PUBLISHED_ENCODERS


def has_mtp(architecture):
    config_class = getattr(architecture.read_config, "__self__", ModelConfig)
    return config_class.build_mtp is not ModelConfig.build_mtp


def row_of(module):
    """A family's name is the part of its file's docstring before the first colon."""
    architectures = module.ARCHITECTURES
    published = [
        PUBLISHED[each.model_type] for each in architectures if each.model_type in PUBLISHED
    ]
    cells = [
        module.__doc__.partition(":")[0],
        ", ".join(dict.fromkeys(f"`{each.name}`" for each in architectures)),
        "Yes" if any(each.vision for each in architectures) else "",
        "Yes" if any(map(has_mtp, architectures)) else "",
        ", ".join(f"`{name}`" for name in dict.fromkeys(published)) or "None yet",
    ]
    return f"| {' | '.join(cells)} |\n".replace("|  |", "| |").replace("|  |", "| |")


def with_current_table(page):
    names = [each.name for each in pkgutil.iter_modules(families.__path__)]
    rows = [row_of(importlib.import_module(f"{families.__name__}.{name}")) for name in names]
    table = (
        HEADER
        + "|---|---|---|---|---|\n"
        + "".join(sorted(rows, key=lambda row: row.lower().split(" | ")[0]))
    )
    updated, count = re.subn(r"\| Family \|.*\n(\|.*\n)+", lambda match: table, page)
    assert count == 1
    return updated
