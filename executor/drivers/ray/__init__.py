"""Runs each replica as an actor on a Ray cluster. Ray is imported only when a pipeline asks."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ....scheduler.errors import ConfigError
from ....scheduler.graph import Graph
from ..base import Driver

LOCAL = "local"


def driver_for_cluster(graph: Graph) -> Callable[..., Driver[Any]]:
    # Ray reads these as it is imported. It would answer SIGTERM with a stack trace.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    if graph.ray_address == LOCAL:
        # Otherwise a local cluster would advertise the machine's external address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        from .driver import RayDriver
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "ray":
            raise
        raise ConfigError(
            f"{graph.name}: `cluster` needs Ray, which is not installed: "
            "pip install 'stagewise[ray]'"
        ) from None
    return partial(RayDriver, graph)
