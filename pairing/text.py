"""Text for people: counts with their nouns, and a user's text that cannot act on a terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence

_ROLE = re.compile(r"\b[Tt]he (reference|suspect)\b")


def printable(line: str) -> str:
    """With control characters, line breaks among them, written as escapes."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line.expandtabs())


def count(how_many: int, noun: str, plural: str = "") -> str:
    return f"{how_many:,} {noun if how_many == 1 else plural or noun + 's'}"


def some_of(names: Sequence[str], most: int) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def name_hosts(hosts: Iterable[str]) -> str:
    """Each once. More than a few are only counted."""
    names = list(dict.fromkeys(hosts))
    return f"{len(names):,} nodes" if len(names) > 3 else ", ".join(names) or "this host"


def with_its_host(node: str, host: str | None) -> str:
    """A node such as `vm #2` names its host already, and one such as `GPU 3` does not."""
    return node if not host or node.partition(" #")[0] == host else f"{host} {node}"


def with_names(text: str, names: Mapping[str, str]) -> str:
    """With names in place of roles. In a sweep's tie the roles are arbitrary, and the reference may be the bad node."""
    return _ROLE.sub(lambda found: names.get(found[1], found[0]), text)
