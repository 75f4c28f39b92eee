"""Keeps the runtimes from reporting their use."""

import os
import sys
from typing import Any


def switch_off_telemetry() -> None:
    """Works only before a runtime is imported."""
    if not os.environ.get("ORT_DISABLE_TELEMETRY"):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # `import openvino` sends an event through this package, unless importing the package fails.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
