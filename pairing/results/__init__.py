"""What a run found: events, their store, and every view of them. Never imports torch."""
