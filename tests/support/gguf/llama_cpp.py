"""Runs llama.cpp's converter and tools. A test that calls one skips where they are absent."""

import contextlib
import logging
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

SOURCE_VARIABLE = "STOKER_TEST_LLAMA_CPP"  # It names a checkout of llama.cpp.
TOOLS_VARIABLE = "STOKER_TEST_LLAMA_CPP_TOOLS"  # It names the folder of its built programs.

_own_modules = {}  # The checkout has a `gguf` package of its own, which may be newer.


def source_folder():
    if not os.environ.get(SOURCE_VARIABLE):
        pytest.skip(f"{SOURCE_VARIABLE} does not name a checkout of llama.cpp")
    return Path(os.environ[SOURCE_VARIABLE])


def tool(name):
    """Returns the path of a program, such as llama-quantize."""
    folder = os.environ.get(TOOLS_VARIABLE)
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"{TOOLS_VARIABLE} does not name a folder that has {name}")
    return Path(folder) / name


@contextlib.contextmanager
def checkout_on_path():
    """Within this, `gguf` and `conversion` are the checkout's."""
    source = source_folder()

    def take_modules():
        names = [name for name in sys.modules if name.split(".")[0] in ("gguf", "conversion")]
        return {name: sys.modules.pop(name) for name in names}

    installed = take_modules()
    sys.modules.update(_own_modules)
    try:
        with mock.patch.object(sys, "path", [str(source), str(source / "gguf-py"), *sys.path]):
            yield source
    finally:
        _own_modules.update(take_modules())
        sys.modules.update(installed)


def convert(folder, *flags, outtype="f32", vocabulary=False, path=None):
    """Returns the GGUF of a checkpoint, which by default is put beside its folder.

    The converter refuses a tokenizer that it does not know, as that of a tiny checkpoint. So unless
    `vocabulary` is set, the file has none.
    """
    path = path or folder.with_name(f"{folder.name}-{outtype}.gguf")
    arguments = [str(folder), "--outfile", str(path), "--outtype", outtype, *flags]
    with checkout_on_path() as source, contextlib.ExitStack() as patches:
        from conversion.base import TextModel
        from gguf import TensorNameMap

        # An architecture's own names are written into this table, where they would outlast it.
        patches.enter_context(mock.patch.dict(TensorNameMap.block_mappings_cfg))
        script = str(source / "convert_hf_to_gguf.py")
        patches.enter_context(mock.patch.object(sys, "argv", [script, *arguments]))
        patches.enter_context(mock.patch.object(logging, "basicConfig"))
        if not vocabulary:
            prepare_metadata = TextModel.prepare_metadata

            def without_vocabulary(self, vocab_only):
                self.set_vocab = lambda: self.gguf_writer.add_tokenizer_model("none")
                prepare_metadata(self, vocab_only)

            patch = mock.patch.object(TextModel, "prepare_metadata", without_vocabulary)
            patches.enter_context(patch)
        runpy.run_path(script, run_name="__main__")
    if {"--mtp", "--no-mtp"} & set(flags):  # These are set on a model's class, for good.
        _own_modules.clear()
    return path


def quantise(path, type_name, *flags):
    result = path.with_name(f"{path.stem}-{type_name}.gguf")
    command = [tool("llama-quantize"), *flags, path, result, type_name, "1"]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert finished.returncode == 0, finished.stderr[-2000:]
    return result
