"""Probes on a user's own script. It may run in an environment that has only torch."""
