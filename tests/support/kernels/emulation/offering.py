"""Makes Stoker take a module that the tests have compiled for an installed build."""

import importlib.util
import sys

from stoker.ops import builds

LIBRARY_VARIABLE = "STOKER_TEST_KERNELS_LIBRARY"


def import_library(library):
    spec = importlib.util.spec_from_file_location(f"stoker.ops.{library.stem}", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def offer(library):
    """From now on, the processor seems to run the library's build, and to run none better."""
    module = import_library(library)
    sys.modules[module.__name__] = module
    name = library.stem.removeprefix("_kernels_")
    names = [name, *(other for other in builds._runnable() if other != name)]
    builds._runnable = lambda: names
