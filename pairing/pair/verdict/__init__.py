"""Which side of a pair is at fault, if anything shows that."""
