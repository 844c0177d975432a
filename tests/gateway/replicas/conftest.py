import pytest

from tests.gateway.replicas.support import Cluster


@pytest.fixture
def cluster(rig, tmp_path):
    cluster = Cluster(rig, tmp_path)
    yield cluster
    cluster.close()
