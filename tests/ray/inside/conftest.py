import os
import tempfile
from pathlib import Path

import pytest
from support.behaviour import Bench


@pytest.fixture
def cluster_folder():
    """Every node sees it, and has its cache in a folder of its name there."""
    if "STAGEWISE_TEST_CLUSTER" not in os.environ:
        pytest.skip("test_cluster.py runs this, on a node of its cluster")
    return Path(os.environ["STAGEWISE_TEST_CLUSTER"])


@pytest.fixture
def private(cluster_folder):
    """A bench whose folder only the server's node sees."""
    bench = Bench(Path(tempfile.mkdtemp(dir=cluster_folder / "private")))
    yield bench
    bench.close()
