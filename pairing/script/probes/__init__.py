"""Turns what the hooks tell into probes, and into the records that explain a mismatch."""
