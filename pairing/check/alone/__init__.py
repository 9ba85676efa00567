"""Runs the operators that led to a divergence alone, in new processes."""
