"""This process's one connection to Ray, which all of its pipelines share."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from urllib.parse import urlsplit

import ray

from ....scheduler.errors import ConfigError
from ...system.budget import cpu_budget
from . import LOCAL

_REACH_S = 10.0
_CONNECT_S = 120.0


class _Connection:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # None while there is no connection, or the application made its own.
        self._address: str | None = None
        self._users = 0
        self._ended = threading.Event()

    def join(self, address: str) -> None:
        with self._lock:
            if not ray.is_initialized():
                self._address = None
            elif self._address is None:
                _check_is_current(address)
            elif address != self._address and (address != "auto" or self._address == LOCAL):
                if self._users:
                    raise ConfigError(
                        f"cannot use the Ray cluster {address!r}: another pipeline of this "
                        f"process uses {self._address!r}, and Ray allows a process only one"
                    )
                self._disconnect()
            if not ray.is_initialized():
                self._connect(address)
            self._users += 1

    def leave(self) -> None:
        """A cluster that we started is shut down when its last pipeline stops."""
        with self._lock:
            self._users -= 1
            if not self._users and self._address == LOCAL:
                self._disconnect()

    def _connect(self, address: str) -> None:
        if address not in (LOCAL, "auto"):
            _check_reachable(address)
        outcome: Future[None] = Future()
        self._ended = ended = threading.Event()

        # On the main thread Ray would take over SIGTERM, and the server would not drain. This
        # thread stays alive, since a local cluster dies with the thread that started it.
        def hold() -> None:
            try:
                _initialise(address)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
                ended.wait()

        threading.Thread(target=hold, name="stagewise-ray", daemon=True).start()
        try:
            outcome.result(_CONNECT_S)
        except Exception as error:
            reason = " ".join(str(error).split()) or f"no answer in {_CONNECT_S:g} s"
            verb = "start a" if address == LOCAL else "join the"
            raise ConfigError(f"cannot {verb} Ray cluster {address!r}: {reason}") from None
        self._address = address

    def _disconnect(self) -> None:
        ray.shutdown()
        self._address = None
        self._ended.set()


def _initialise(address: str) -> None:
    if address == LOCAL:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(LOCAL, num_cpus=cpu_budget(), include_dashboard=False, logging_level=logging.ERROR)
    else:
        ray.init(address, logging_level=logging.ERROR)


def _check_reachable(address: str) -> None:
    """Fails quickly if nothing listens there. Ray itself would retry for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise ConfigError(
            f"`cluster.ray` must be auto, local or the head node's HOST:PORT, not {address!r}"
        )
    try:
        socket.create_connection((host, port), _REACH_S).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot reach the Ray cluster at {address}: {error}") from None


def _check_is_current(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    if address not in ("auto", current):
        raise ConfigError(
            f"cannot use the Ray cluster {address!r}: this process has already joined {current}; "
            "write `cluster: {ray: auto}` to use that one"
        )


_connection = _Connection()


def connect(address: str) -> Callable[[], None]:
    """Blocks until connected. Returns what to call, once, when the pipeline is done with Ray."""
    _connection.join(address)
    return _connection.leave
