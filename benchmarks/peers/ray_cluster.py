"""Starts a private Ray, and only where it cannot reach any other machine."""

import os
import socket
import sys
from pathlib import Path

import ray


def start_ray() -> None:
    # Without that file Ray asks cloud metadata addresses, even with usage statistics off.
    if not (
        [name for _, name in socket.if_nameindex()] == ["lo"]
        and (Path.home() / "ray_bootstrap_config.yaml").exists()
        and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
    ):
        sys.exit("start Ray through benchmarks/compare.py, which cuts it off from the network")
    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=1 << 30,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path.home()),
    )
