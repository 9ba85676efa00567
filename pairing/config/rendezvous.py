"""How the hosts of one side find each other. The options are spelled as torchrun's."""

from typing import Annotated, Literal

from pydantic import Field

from pairing.config.address import Address
from pairing.config.options import Count, Options
from pairing.errors import UsageError


class Rendezvous(Options):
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
    """Who hosts the store there: with c10d, whichever host has that address; with static, --node-rank 0."""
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
