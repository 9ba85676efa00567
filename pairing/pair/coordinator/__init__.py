"""The process between the two nodes: relay, step decisions and metrics. Never imports torch."""
