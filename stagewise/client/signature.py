"""A served pipeline's inputs as last seen, by which lists and scalars are converted."""

from ..executor.rpc.status import was_answered
from ..executor.rpc.tensors import decode_ports
from ..proto import pipeline_executor_pb2 as pb
from ..scheduler.errors import InputError, RejectedError, StagewiseError
from .connection import Connection
from .requests import Inputs, Ports, Sent, encode_request


class Signature:
    """A reload may have changed it, so a refused request is sent again if it proves stale."""

    def __init__(self, connection: Connection, name: str, ports: Ports) -> None:
        self.connection = connection
        self.name = name
        self.ports = ports

    def describe(self) -> pb.DescribeReply:
        request = pb.DescribeRequest(pipeline=self.name)
        reply = self.connection.call("Describe", request, pb.DescribeReply)
        self.ports = decode_ports(reply.inputs)
        return reply

    def encode(self, options: bytes, inputs: Inputs) -> Sent:
        while True:
            ports = self.ports
            try:
                return Sent(encode_request(options, inputs, ports), dict(inputs), ports)
            except InputError:
                if not self.is_stale(ports):
                    raise

    def send(self, method: str, options: bytes, inputs: Inputs) -> bytes:
        while True:
            sent = self.encode(options, inputs)
            try:
                return self.connection.send(method, sent.data)
            except InputError as error:
                if not (is_refusal(error) and self.is_stale(sent.ports)):
                    raise

    def is_stale(self, ports: Ports) -> bool:
        try:
            self.describe()
        except StagewiseError:
            return False
        return self.ports != ports


def is_refusal(error: InputError) -> bool:
    """Not a module's rejection, nor a reply that was too large: those requests have run."""
    return was_answered(error) and not isinstance(error, RejectedError)
