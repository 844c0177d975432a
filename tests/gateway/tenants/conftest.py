import pytest

from pdrouter.config.settings import PoolSettings
from tests.gateway.replicas.conftest import cluster as cluster
from tests.worker.support import workers


@pytest.fixture(scope="package")
def emulated():
    """A pool of one emulated worker."""
    with workers(("--emulate", "instant", "--served-model-name", "m")) as (worker,):
        yield PoolSettings("all", [worker.url])
