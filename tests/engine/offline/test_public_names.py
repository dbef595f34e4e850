"""vLLM's import paths lead to Stoker's classes, and importing the package loads none of them."""

import importlib
import re
import subprocess
import sys

import pytest

import stoker
from stoker.contract.settings import version
from support.files import ROOT

VLLM_EXPORTS = """
    LLM LLMEngine AsyncLLMEngine EngineArgs AsyncEngineArgs SamplingParams PoolingParams PromptType
    TextPrompt TokensPrompt ModelRegistry initialize_ray_cluster RequestOutput CompletionOutput
    PoolingOutput PoolingRequestOutput EmbeddingOutput EmbeddingRequestOutput ClassificationOutput
    ClassificationRequestOutput ScoringOutput ScoringRequestOutput __version__ __version_tuple__
"""


def test_the_package_exports_what_vllm_does():
    assert set(stoker.__all__) == {*VLLM_EXPORTS.split(), "AsyncLLM"}
    assert all(getattr(stoker, name) for name in stoker.__all__)
    assert stoker.AsyncLLMEngine is stoker.AsyncLLM and stoker.__version__ == version()
    assert stoker.inputs.TokensPrompt is stoker.TokensPrompt
    with pytest.raises(AttributeError, match="Unheard"):
        _ = stoker.Unheard


def test_the_manual_lists_each_paths_names():
    rows = re.findall(
        r"^\| (`stoker[.`].*?) \| (.*) \|$", (ROOT / "docs/python.md").read_text(), re.M
    )
    assert len(rows) > 15
    for paths, names in rows:
        for path in re.findall(r"`(stoker[\w.]*)`", paths):
            module = importlib.import_module(path)
            assert set(re.findall(r"`(\w+)`", names)) == set(module.__all__), path
            for name in set(module.__all__) & set(stoker.__all__):
                assert getattr(module, name) is getattr(stoker, name)


def test_what_cannot_apply_says_so():
    assert "LlamaForCausalLM" in stoker.ModelRegistry.get_supported_archs()
    with pytest.raises(NotImplementedError, match="model_impl"):
        stoker.ModelRegistry.register_model("Mine", object)
    with pytest.raises(NotImplementedError, match="distributed_executor_backend"):
        stoker.initialize_ray_cluster(None)


def test_imports_are_lazy_and_light():
    program = (
        "import sys, stoker\n"
        "print([name for name in sys.modules if name.startswith('stoker.')])\n"
        "from stoker import *\n"
        "print({'torch', 'transformers', 'numpy', 'prometheus_client'} & {*sys.modules})\n"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\nset()\n"
