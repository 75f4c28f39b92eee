import pytest
from support.ray_cluster import obstacle


@pytest.fixture(scope="session")
def namespaces():
    if reason := obstacle():
        pytest.skip(reason)
