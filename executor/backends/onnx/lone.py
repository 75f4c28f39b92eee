"""A second ONNX session with more threads, for a request that has the machine to itself.

Replicas of one thread give the most throughput, but leave the other cores idle at low load. An ONNX
session's thread count is fixed, so using those cores takes a second one. It is opened when first
needed, and only from the compile cache, so that the two share their weights.
"""

from ....scheduler.signature import Signature
from .caller import Caller
from .compiler import Compiler


class LoneCaller:
    """Opens the ONNX session with more threads when it is first asked for."""

    def __init__(self, compiler: Compiler, digest: str, signature: Signature) -> None:
        self._compiler = compiler
        self._digest = digest
        self._signature = signature
        self._is_decided = False
        self._caller: Caller | None = None

    def get(self, threads: int) -> Caller | None:
        if not self._is_decided:
            self._is_decided = True
            if session := self._compiler.reopen(self._digest, threads):
                self._caller = Caller(session, self._signature)
        return self._caller

    def close(self) -> None:
        """Also called when parameters change, which makes the cached model out of date."""
        self._is_decided, self._caller = True, None
