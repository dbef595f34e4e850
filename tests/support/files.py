"""Where the tests' files are: in the repository, on the Hugging Face Hub, or outside both."""

import os
from pathlib import Path

import pytest

from stoker.contract.errors import StartupError
from stoker.weights.hub import find_snapshot

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "tests/configs"
PROGRAMS = ROOT / "tests/support/programs"
VECTORS = ROOT / "tests/vectors"  # its README.md says where each file comes from
CAT = VECTORS / "cat.jpg"
PROSE_FILE = VECTORS / "prose.txt"
OUTSIDE = Path(os.environ.get("STOKER_TEST_FILES", ROOT.parent / "shared"))

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def downloaded(name, *, weights=True):
    """Returns the folder of a model from the Hub.

    If the download fails, the test is skipped. `.ci/run` sets STOKER_TEST_REQUIRE_DOWNLOADS, which
    fails it instead, so that CI cannot pass without a test on real weights.
    """
    try:
        snapshot = find_snapshot(name, for_weights=weights)
        if weights:
            snapshot.fetch(snapshot.shards())
    except StartupError as error:
        reason = f"{name} cannot be downloaded: {error}"
    else:
        return snapshot.folder
    if os.environ.get("STOKER_TEST_REQUIRE_DOWNLOADS"):
        pytest.fail(reason)
    pytest.skip(reason)


def outside_file(name):
    """Returns the path of someone else's published file, or skips the test if it is absent."""
    if not (OUTSIDE / name).exists():
        pytest.skip(f"{name} is not part of this repository; STOKER_TEST_FILES names its folder")
    return OUTSIDE / name
