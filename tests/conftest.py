import os
import signal
import threading

import pytest
from support.behaviour import Bench

from stagewise.executor.system.logs import writer

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A shell starts a background job with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or fills the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEWISE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.close()


class FlushedLog:
    """Pytest's `caplog`, which first waits for the thread that writes the engine's log."""

    def __init__(self, captured):
        self._captured = captured

    def __getattr__(self, name):
        written = threading.Event()
        writer().put(written.set)
        assert written.wait(60), "the log's thread is stuck"
        return getattr(self._captured, name)


@pytest.fixture
def caplog(caplog):
    flushed = FlushedLog(caplog)
    # Or a late line of an earlier test could appear in this one.
    flushed.clear()
    return flushed
