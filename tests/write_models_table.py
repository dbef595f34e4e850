"""Writes the table of docs/models.md from the registry: python tests/write_models_table.py"""

from support.models_table import MODELS_PAGE, with_current_table

MODELS_PAGE.write_text(with_current_table(MODELS_PAGE.read_text()))
