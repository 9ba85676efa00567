"""The options of the processes, as against those of the job: addresses, serving, security, rendezvous."""

import ipaddress
import os
import re
import socket
import ssl
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from pairing.config.options import Count, Duration, Options
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError, file_errors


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


DEFAULT_ADDRESS = "127.0.0.1:7411"
MAX_NODES = 4096
NODE_NAME = r"\w[\w.-]*"


class PageOptions(Options):
    http: str = "127.0.0.1:0"
    """HOST:PORT for the live page, /metrics and /healthz. Port 0 takes a free one. Off loopback, the page needs
    the token, as a bearer token or as the password."""
    http_token: bool = False
    """Require the token for /metrics too, and on loopback."""
    linger: Duration | None = None
    """Keep serving this long after the end, so that the last values are scraped."""
    textfile: Path | None = None
    """Also write the metrics to this .prom file, for node-exporter."""
    name: str | None = None
    """The `pair` label of the metrics. By default the run folder's name."""


class ServerOptions(PageOptions):
    trace: Path | None = None
    """A trace of the same job from `pairing record`. Recorded on a third node, it outvotes a repeatable fault.
    For a sweep, one from --save-trace."""
    resume: Path | None = None
    """Go on with the run in this folder, from its last checkpoint. Its job and findings are kept."""
    restarts: Annotated[int, Field(ge=0)] = 0
    """Resume by itself this often, after a crash or a stall."""
    timeout: Duration = "10m"
    """End the run when no rank has reached a new probe for this long. Loading, scoring and reruns get at least 30m."""
    reconnect: Duration = "15s"
    """How long a broken connection may take to come back."""


_LONGEST_TOKEN = 1024


class Security(Options):
    token_file: Path | None = None
    """A file that holds the shared token, in place of the PAIRING_TOKEN variable."""
    tls_cert: Path | None = None
    """This process's certificate, as PEM. On the coordinator it turns TLS on."""
    tls_key: Path | None = None
    """That certificate's private key."""
    tls_ca: Path | None = None
    """The authority that the other end must be certified by. On the coordinator it asks for mutual TLS."""

    def token(self) -> str:
        token = os.environ.get(TOKEN_VARIABLE, "")
        if self.token_file:
            with file_errors(f"--token-file {self.token_file}"), self.token_file.open(encoding="utf-8-sig") as file:
                token = file.read(2 * _LONGEST_TOKEN)
            if not token.strip():
                raise UsageError(f"--token-file {self.token_file} is empty")
        if len(token.strip()) > _LONGEST_TOKEN or not token.strip().isprintable():
            raise UsageError(f"the token must be one line of at most {_LONGEST_TOKEN} characters")
        return token.strip()

    def pem_files(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """The authority, key and certificate. They are tried here, since gRPC would not say what is wrong."""
        if bool(self.tls_cert) != bool(self.tls_key):
            raise UsageError("--tls-cert and --tls-key go together")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.tls_ca:
            with file_errors(f"--tls-ca {self.tls_ca}"):
                context.load_verify_locations(self.tls_ca)
        if self.tls_cert:
            with file_errors(f"--tls-cert {self.tls_cert} with --tls-key {self.tls_key}"):
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        authority, key, certificate = (
            path.read_bytes() if path else None for path in (self.tls_ca, self.tls_key, self.tls_cert)
        )
        return authority, key, certificate


class Rendezvous(Options):
    """How the hosts of one side find each other. The options are spelled as torchrun's."""

    nnodes: Count = 1
    """Hosts on this side. Each runs one worker, with an equal share of the ranks."""
    node_rank: Annotated[int, Field(ge=0)] | None = None
    """This host's place among them. By default the order of joining."""
    nproc_per_node: Count | None = None
    """Ranks on this host. It follows from the job, so it is only checked."""
    master_addr: str | None = None
    """One of this side's hosts, where its ranks meet."""
    master_port: Annotated[int, Field(ge=1, le=65535)] = 29500
    """The port there."""
    rdzv_endpoint: str | None = None
    """The same, as HOST:PORT."""
    rdzv_backend: Literal["static", "c10d"] = "c10d"
    """Who serves the store there: the host that has that address, or with static and --node-rank, node 0."""
    rdzv_id: str = "pairing"
    """Keeps this side's keys in that store apart from others."""

    def endpoint(self) -> Address | None:
        """None for a side on one host."""
        if (self.node_rank or 0) >= self.nnodes:
            raise UsageError(f"--node-rank {self.node_rank} needs --nnodes above it")
        if self.nnodes == 1:
            return None
        if self.rdzv_endpoint:
            has_port = self.rdzv_endpoint.rpartition("]")[2].count(":")
            return Address.parse(self.rdzv_endpoint + ("" if has_port else ":29400"), "--rdzv-endpoint")
        if not self.master_addr:
            raise UsageError(f"--nnodes {self.nnodes} needs --master-addr or --rdzv-endpoint")
        return Address(self.master_addr, self.master_port)

    def local_ranks(self, node: int, num_ranks: int) -> range:
        share, rest = divmod(num_ranks, self.nnodes)
        if rest or self.nproc_per_node not in (None, share):
            raise UsageError(f"the job's {num_ranks} ranks do not fit --nnodes {self.nnodes} and --nproc-per-node")
        return range(node * share, (node + 1) * share)


def listening_address(listen: str, security: Security, no_token: bool, flag: str = "--listen") -> tuple[Address, str]:
    """With the token."""
    address, token = Address.parse(listen, flag), security.token()
    if not (token or no_token or address.is_loopback):
        raise UsageError(
            f"{flag} {address} lets other hosts read or overwrite a node's weights; "
            f"set {TOKEN_VARIABLE} or --token-file, or accept that with --no-token"
        )
    return address, token


def parse_nodes(text: str, fewest: int) -> tuple[str, ...]:
    """A count gives as many empty names."""
    names = text.replace(",", " ").split()
    is_count = bool(re.fullmatch(r"[+-]?\d{1,18}", text.strip()))
    for name, times in Counter(() if is_count else names).items():
        if times > 1 or not re.fullmatch(NODE_NAME, name):
            why = "is given twice" if times > 1 else "is not one node's name; `pairing launch slurm` takes ranges"
            raise UsageError(f"--nodes: {name[:80]} {why}")
    if not fewest <= (count := int(text) if is_count else len(names)) <= MAX_NODES:
        raise UsageError(f"--nodes: a sweep takes from {fewest} to {MAX_NODES:,} nodes, and this is {count:,}")
    return ("",) * count if is_count else tuple(names)
