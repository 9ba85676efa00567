"""The part of a watch that runs inside the job. It needs only torch and xxhash, and starts no thread."""
