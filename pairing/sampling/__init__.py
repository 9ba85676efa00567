"""Checks a sample of the kernels that a process runs, with no second device. It needs only torch and xxhash."""
