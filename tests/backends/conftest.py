import pytest
from support.behaviour import Bench


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """A compile cache of the test's own."""
    monkeypatch.setenv("STAGEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("STAGEWISE_CACHE_MAX_MB", raising=False)
    return tmp_path / "cache" / "compiled"


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.close()
