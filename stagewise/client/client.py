"""A connection to a server, which hands out its pipelines."""

from typing import Self

from ..executor.rpc.channels import MAX_MESSAGE_MB, File, channel_credentials
from ..executor.rpc.tensors import decode_ports
from ..proto import pipeline_executor_pb2 as pb
from .connection import Connection
from .pipeline import RemotePipeline
from .requests import checked_text


class Client:
    """Talks to the server at `target`, which is HOST:PORT. Thread-safe.

    `token` is the server's bearer token, or its admin token. `tls=True` trusts the usual public
    authorities, and `tls_ca` only those in that file. `tls_cert` and `tls_key` are for mutual TLS.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        max_message_mb: int = MAX_MESSAGE_MB,
    ) -> None:
        credentials = channel_credentials(tls=tls, ca=tls_ca, cert=tls_cert, key=tls_key)
        self._connection = Connection(target, credentials, token, max_message_mb)

    def pipeline(self, name: str) -> RemotePipeline:
        """A pipeline that the server has started."""
        request = pb.DescribeRequest(pipeline=checked_text(name, "a pipeline's name"))
        reply = self._connection.call("Describe", request, pb.DescribeReply)
        return RemotePipeline(self._connection, name, decode_ports(reply.inputs))

    def init(self, name: str, *, reload: bool = False) -> RemotePipeline:
        """Starts the pipeline unless it is running. `reload` swaps in its file's new version."""
        request = pb.InitRequest(pipeline=checked_text(name, "a pipeline's name"), reload=reload)
        reply = self._connection.call("Init", request, pb.InitReply)
        return RemotePipeline(self._connection, name, decode_ports(reply.inputs))

    def list(self) -> dict[str, str]:
        """Each pipeline's state: "stopped", "starting", "ready" or "unhealthy"."""
        reply = self._connection.call("List", pb.ListRequest(), pb.ListReply)
        state_name = pb.PipelineStatus.State.Name
        return {entry.name: state_name(entry.state).lower() for entry in reply.pipelines}

    def close(self) -> None:
        """Hangs up on the calls in progress. Stops no pipeline."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._connection.target!r})"
