"""A second session with more threads, for a request that has the machine to itself.

Replicas of one thread give the most throughput, but leave the other cores idle at low load. A
session's threads are fixed, so using those cores takes another session. It is opened on first
need, and only from the compile cache, where it shares its weights with the first.
"""

from ....scheduler.signature import Signature
from .caller import Caller
from .compiler import Compiler


class LoneCaller:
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
        """Also for a change of parameters, after which the cached model is out of date."""
        self._is_decided, self._caller = True, None
