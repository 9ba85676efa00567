"""`pairing diff`: a lock-step pair whose bits are meant to differ. Only what rounding cannot explain counts."""
