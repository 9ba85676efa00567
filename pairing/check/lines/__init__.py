"""Reads the logs of a script's own lines."""
