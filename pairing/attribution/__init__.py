"""The tests that find out which side erred: a replay, a check of memory, and a trace's vote."""
