"""One node of a pair: its link to the coordinator, its ranks, and the policies that they run."""
