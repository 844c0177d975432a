import contextlib
from pathlib import Path

import pytest
import xxhash

import kvtransfer
from tests.real_vllm import servers
from tests.real_vllm.recorder import NoRecorder, Recorder


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite tests/engines/recorded")


@pytest.fixture(scope="module")
def recorder(request):
    with contextlib.ExitStack() as stack:
        yield Recorder(stack) if request.config.getoption("--record") else NoRecorder()


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """A folder of all that our connector needs and vLLM's environment lacks."""
    folder = tmp_path_factory.mktemp("packages")
    for package in (kvtransfer, xxhash):
        (folder / package.__name__).symlink_to(Path(package.__file__).parent)
    return folder


@pytest.fixture(scope="session")
def random_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    servers.run_module("random_models", folder)
    return folder
