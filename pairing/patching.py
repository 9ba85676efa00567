"""Changes one attribute, or one entry of a mapping, for a while."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import TypeVar

_Value = TypeVar("_Value")


@contextmanager
def with_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """One that was inherited is inherited again afterwards."""
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextmanager
def with_item(mapping: MutableMapping[str, _Value], name: str, value: _Value) -> Iterator[None]:
    """No other entry is touched, since NCCL's and gRPC's threads may be reading the environment."""
    before, mapping[name] = mapping.get(name), value
    try:
        yield
    finally:
        if before is None:
            mapping.pop(name, None)
        else:
            mapping[name] = before
