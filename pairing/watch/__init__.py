"""`pairing watch`: checks a sample of a real job's kernels as it trains, with no twin.

`job/` runs inside the job's ranks, and only finds suspicions. `node/` runs beside the job on each node, with the
testers. The rest is the coordinator, which has each suspicion tested, and what is made of its events.
"""
