import pytest

from tests.gateway.fleet.kubernetes.mock_api import MockApi, write_kubeconfig


@pytest.fixture
def api():
    api = MockApi()
    yield api
    api.close()


@pytest.fixture
def kubeconfig(api, tmp_path):
    return write_kubeconfig(tmp_path / "kubeconfig", api.url, api.token)
