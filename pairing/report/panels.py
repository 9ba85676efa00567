"""The kinds of panel that the page can draw, apart from its plots. All their text stays text."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Hyperlink:
    text: str
    href: str
    """Relative, and never a user's text."""


@dataclass(frozen=True)
class Card:
    """Labelled facts."""

    title: str
    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    id: str
    title: str
    rows: Sequence[Sequence[str | Hyperlink]]
    header: Sequence[str] = ()
    caption: str = ""


@dataclass(frozen=True)
class Tile:
    title: str
    value: str
    lines: Sequence[str]
    share: float | None = None
    """For a bar of progress."""
    style: str = ""
