"""What two handshakes have in common: the job, the environment, the machine and the device."""

from collections.abc import Iterable, Mapping

from pairing.store.events import Joined

Differences = dict[str, tuple[str, str]]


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
        found |= {device.id for device in (joined.device, *joined.host_devices) if _has_uuid(device.id)}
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
