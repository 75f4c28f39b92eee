"""`/v2`: the Open Inference Protocol's REST form, with Triton's extensions."""

from .paths import routes

__all__ = ["routes"]
