"""What crosses the wire, and how it gets there whole. Never imports torch."""
