"""Pairing settles whether a node computes correctly. The public surface is named in docs/reference.md."""

__version__ = "0.1.0"
