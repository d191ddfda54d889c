import pytest
from cluster import Cluster, Release


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")).running() as running:
        yield running


@pytest.fixture
def release(cluster):
    return Release(cluster)
