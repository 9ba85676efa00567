"""A host and a port, as users type them."""

import ipaddress
import socket
from dataclasses import dataclass

from pairing.errors import UsageError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise UsageError(f"{option} {text}: write HOST:PORT, such as 127.0.0.1:7411 or [::1]:7411")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def for_others(self) -> "Address":
        """Where a listener on all interfaces can be found."""
        return Address(socket.gethostname(), self.port) if self.host in ("0.0.0.0", "::") else self

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
