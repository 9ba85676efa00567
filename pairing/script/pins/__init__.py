"""Sources of nondeterminism that a rerun can watch, and hold still. The runs under test are never pinned."""
