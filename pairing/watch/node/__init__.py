"""The part of a watch that runs beside the job on each node: `pairing watch` itself, and its testers."""
