"""A user's own script as a workload. Inside its processes, this needs only torch and xxhash."""
