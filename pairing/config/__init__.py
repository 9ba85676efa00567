"""What to run: the options of a run, of the built-in job and of the processes."""
