"""What happens to one tensor at one place: taps, digests, comparison and fault injection."""
