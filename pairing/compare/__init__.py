"""The one comparison: aligns two streams of probes, finds the first divergence, and keeps streams in traces."""
