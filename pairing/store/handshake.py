"""Who ran a job, and what two ranks have in common: the job, the environment, the machine and the device."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from pydantic import model_validator

from pairing.compare.streams import SCRIPT
from pairing.hardware.inventory import Device, System
from pairing.probe.keys import Role, WorkloadKind
from pairing.record import Event

Differences = dict[str, tuple[str, str]]


class Joined(Event):
    """One rank's side of the handshake."""

    event: Literal["joined"] = "joined"
    role: Role
    rank: int
    num_ranks: int
    host: str
    device: Device
    other_devices: tuple[Device, ...] = ()
    """The further accelerators that a script's rank computes on."""
    host_devices: tuple[Device, ...] = ()
    identity: dict[str, str] = {}
    environment: dict[str, str] = {}
    num_layers: int = 0
    system: System | None = None
    software: dict[str, str] = {}
    """The versions of what it has loaded. A name that is missing here is unknown, and so no difference."""
    notes: tuple[str, ...] = ()
    workload: WorkloadKind

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.device, *self.other_devices

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Older files do not name the workload, but only a script's have a digest of its main file."""
        return {
            "workload": WorkloadKind.SCRIPT if SCRIPT in fields.get("environment", ()) else WorkloadKind.BUILT_IN
        } | fields


class Handshake:
    def __init__(self, roles: Iterable[Role]) -> None:
        self.ranks: dict[Role, dict[int, Joined]] = {role: {} for role in roles}
        self.num_layers = 0

    def add(self, joined: Joined) -> None:
        self.ranks[joined.role][joined.rank] = joined
        self.num_layers = max(self.num_layers, joined.num_layers)

    def hosts(self, role: Role) -> str:
        return ", ".join(sorted({joined.host for joined in self.ranks[role].values()}))

    def rank_pairs(self) -> list[tuple[Joined, Joined]]:
        """The reference's and the suspect's, for each rank that has both."""
        references, suspects = (self.ranks.get(role, {}) for role in Role)
        return [(references[rank], suspects[rank]) for rank in sorted(references.keys() & suspects.keys())]

    def differences(self, between: Callable[[Joined, Joined], Differences]) -> Differences:
        """The facts that some pair of ranks does not share: the reference's value, then the suspect's."""
        return {name: values for pair in reversed(self.rank_pairs()) for name, values in between(*pair).items()}

    def devices(self, role: Role) -> tuple[list[Device], list[Device]]:
        """Those of a side's hosts that did, and did not, run a rank."""
        ranks = self.ranks[role].values()
        tested = {(joined.host, device.id): device for joined in ranks for device in joined.devices}
        present = {(joined.host, device.id): device for joined in ranks for device in joined.host_devices}
        return list(tested.values()), [device for key, device in present.items() if key not in tested]


def differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Differences:
    return {
        name: (ours.get(name, "unset"), theirs.get(name, "unset"))
        for name in sorted(ours.keys() | theirs.keys())
        if ours.get(name) != theirs.get(name)
    }


def differing_where_known(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Differences:
    return {name: values for name, values in differing(ours, theirs).items() if name in ours and name in theirs}


def in_job(ours: Joined, theirs: Joined) -> Differences:
    return differing(ours.identity, theirs.identity)


def in_environment(ours: Joined, theirs: Joined) -> Differences:
    return differing(ours.environment, theirs.environment) | differing_where_known(ours.software, theirs.software)


def listed(differences: Differences) -> str:
    return "; ".join(f"{name} ({ours} against {theirs})" for name, (ours, theirs) in differences.items())


def identifiers(ranks: Iterable[Joined]) -> set[str]:
    """All that could show these ranks' machines again: names with no domain, boot ids and GPUs' UUIDs."""
    found = set()
    for joined in ranks:
        names = [joined.host, *([joined.system.name] if joined.system else [])]
        found |= set(map(_without_domain, names))
        found |= {device.id for device in (*joined.devices, *joined.host_devices) if _has_uuid(device.id)}
        found |= {f"rank {joined.rank} on {joined.device.id}"} if _has_uuid(joined.device.id) else set()
        found |= {joined.system.boot_id} if joined.system else set()
    return found - {""}


def share_a_machine(ours: Joined, theirs: Joined) -> bool | None:
    """For ranks that may have run at different times. None where a file does not say."""
    if ours.device.id == theirs.device.id and _has_uuid(ours.device.id):
        return True
    if not (ours.system and theirs.system):
        return None
    if ours.system.boot_id and theirs.system.boot_id:  # Containers on one machine have names of their own.
        return ours.system.boot_id == theirs.system.boot_id
    return ours.system.name == theirs.system.name


def share_a_device(ours: Joined, theirs: Joined) -> bool:
    return bool(share_a_machine(ours, theirs)) and ours.device.id == theirs.device.id


def _without_domain(name: str) -> str:
    first = name.lower().partition(".")[0]
    return name if first.isdecimal() else first  # An IPv4 address has no domain.


def _has_uuid(device_id: str) -> bool:
    return device_id.startswith("GPU-")
