"""The one address that a server listens on."""

import ipaddress
import socket
from typing import NamedTuple

from ..scheduler.errors import ConfigError, UnavailableError


class Address(NamedTuple):
    ip: str
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    def check_free(self) -> None:
        """Raises UnavailableError with the reason, which gRPC only logs."""
        try:
            with socket.socket(socket.AF_INET6 if ":" in self.ip else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(self)
        except OSError as error:
            raise UnavailableError(f"cannot listen on {self}: {error.strerror}") from None


def resolve_address(host: str, port: int) -> Address:
    """Given a name with two addresses, gRPC would be content to get either port."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host!r}: {error}") from None
    _, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(str(address[0]), port)
