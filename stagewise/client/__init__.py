"""The Python client of a Stagewise server."""

from .client import Client
from .pipeline import RemotePipeline

__all__ = ["Client", "RemotePipeline"]
