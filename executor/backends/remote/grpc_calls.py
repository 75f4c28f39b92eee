"""A remote model's calls over gRPC."""

from collections.abc import Generator
from functools import partial
from typing import Any

import grpc

from ....proto import open_inference_pb2 as pb
from ...rpc.channels import channel_credentials, open_channel
from ...rpc.open_inference import SERVICE_NAME
from ..base import Call
from .connection import Connection, Interrupt, if_offered
from .settings import Settings

# Notices, during a call, that the server's machine is gone. Servers hang up on pings that come
# more often than every five minutes.
_OPTIONS = (("grpc.keepalive_time_ms", 330_000),)


class GrpcConnection(Connection):
    """One channel. Only this form of the protocol has streams."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        credentials = channel_credentials(
            tls=settings.tls, ca=settings.tls_ca, cert=settings.tls_cert, key=settings.tls_key
        )
        self._channel = open_channel(
            settings.target, credentials, max_message_mb=settings.max_message_mb, options=_OPTIONS
        )
        self._infer = self._method("ModelInfer")
        # With one request it is the same on the wire, and needs no thread to send that.
        self._stream: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(
            f"/{SERVICE_NAME}/ModelStreamInfer"
        )

    def describe(self, timeout: float) -> tuple[pb.ModelMetadataResponse, pb.ModelConfig]:
        # The two requests have the same fields.
        request = pb.ModelMetadataRequest(name=self.settings.model, version=self.settings.version)

        def ask(method: str) -> bytes:
            return self._method(method)(request.SerializeToString(), timeout, self._metadata)

        config = pb.ModelConfig()
        with self.reading():
            metadata = pb.ModelMetadataResponse.FromString(ask("ModelMetadata"))
            with if_offered():
                config = pb.ModelConfigResponse.FromString(ask("ModelConfig")).config
        return metadata, config

    def stream(self, request: bytes, call: Call, *, retry: bool) -> Generator[bytes, None, None]:
        """Each reply is read when it is asked for. Closing this cancels the remote request."""
        reply, replies = self._retry(partial(self._open, request), call, retry)
        try:
            while reply is not None:
                yield reply
                reply = next(replies, None)
        except grpc.RpcError as error:
            raise self._failure(error) from None
        finally:
            replies.cancel()

    def close(self) -> None:
        self._channel.close()

    def _attempt(self, request: bytes, timeout: float | None, interrupt: Interrupt) -> bytes:
        reply = self._infer.future(request, timeout=timeout, metadata=self._metadata)
        interrupt.set_target(reply.cancel)
        return reply.result()

    def _open(
        self, request: bytes, timeout: float | None, interrupt: Interrupt
    ) -> tuple[bytes | None, Any]:
        """The first reply, and an iterator of the others."""
        replies: Any = self._stream(request, timeout=timeout, metadata=self._metadata)
        interrupt.set_target(replies.cancel)
        return next(replies, None), replies

    def _method(self, name: str) -> "grpc.UnaryUnaryMultiCallable[bytes, bytes]":
        return self._channel.unary_unary(f"/{SERVICE_NAME}/{name}")
