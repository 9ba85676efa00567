"""The tests that find out which side erred: a replay, a check of memory, a trace's vote, and those on one operator.

For the last, `procedure` is the coordinator's part and `tester` a rank's.
"""
