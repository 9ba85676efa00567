"""Many nodes run the same rounds and vote on their digests. Each outlier is then paired."""
