"""The fixtures that tests in several folders use, and the rules for sharing a GPU."""

import os

# No test may write to the user's weight cache. Those that want one name a folder of their own.
# This precedes the imports, some of which copy the environment for their commands.
os.environ["STOKER_NO_WEIGHT_CACHE"] = "1"
os.environ.pop("STOKER_WEIGHT_CACHE_DIR", None)

# These come next, since Triton and torch read the variables that they set while being imported.
from support.cores import keep_torch_on_one_thread
from support.kernels.triton_backend import ON_GPU

# isort: split

import fcntl
import gc
import signal
from pathlib import Path

import hypothesis
import pytest

from stoker import LLM
from stoker.contract.errors import StartupError
from stoker.ops.native import NativeOps
from support.checkpoints.scripted import write_scripted
from support.checkpoints.tiny import write_model
from support.faults.injection import serve_faulty
from support.http.pooling import serve_embedder, serve_reranker
from support.http.server import serve
from support.kernels.comparison import BUILDS, DTYPES, NUM_THREADS, build_kernels
from support.kernels.emulation import use_only_build

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    # A script's background job ignores Ctrl-C, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    use_only_build()
    if ON_GPU:
        from stoker.ops.triton.devices.gpu import check_gpus

        try:
            check_gpus(1)
        except StartupError as error:
            raise pytest.UsageError(error) from None


def pytest_collection_finish():
    """Keeps the garbage collector from walking all of torch and transformers again and again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup():
    keep_torch_on_one_thread()


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no file without that mark, since a GPU machine may lack its packages."""
    if config.option.markexpr != "gpu" or not collection_path.match("test_*.py"):
        return None
    # The conformance tests get the mark from their fixtures.
    if collection_path.parent.name == "conformance" or "mark.gpu" in collection_path.read_text():
        return None
    return True


@pytest.fixture(autouse=ON_GPU)
def share_the_gpu(request):
    """Tests in several processes share the GPU, except for those that fill it."""
    alone = request.node.get_closest_marker("whole_gpu")
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def tiny_and_oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, write_model(folder, max_position_embeddings=32768)


@pytest.fixture(scope="session")
def tiny(tiny_and_oracle):
    return tiny_and_oracle[0]


@pytest.fixture(scope="session")
def llm(tiny):
    with LLM(tiny, dtype="float32", max_model_len=512) as model:
        yield model


@pytest.fixture(scope="session")
def server(tiny):
    with serve(tiny, "--max-model-len", "512") as running:
        yield running


@pytest.fixture(scope="session")
def faulty_server(tiny, tmp_path_factory):
    with serve_faulty(tiny, tmp_path_factory.mktemp("faults")) as server:
        yield server


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    with serve_embedder(tmp_path_factory.mktemp("embedder")) as running:
        yield running


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    with serve_reranker(tmp_path_factory.mktemp("reranker")) as running:
        yield running


@pytest.fixture(params=BUILDS)
def kernels(request):
    """Each build of the C++ kernels that this machine can run or emulate."""
    return build_kernels(request.param)


@pytest.fixture(params=DTYPES)
def native_ops(request, kernels):
    return NativeOps(request.param, NUM_THREADS, kernels)


@pytest.fixture
def plain_native_ops(kernels):
    return NativeOps("float32", NUM_THREADS, kernels)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server with no parser flags. `says[name]` are the fields that get one of its replies."""
    folder = tmp_path_factory.mktemp("scripted")
    says = write_scripted(folder)
    with serve(folder) as running:
        running.says, running.folder = says, folder
        yield running


@pytest.fixture(scope="module")
def browser():
    from support.http.browser import chromium  # A GPU machine has no Playwright.

    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    from support.http.browser import watched_page

    with watched_page(browser) as opened:
        yield opened
