"""What to run: the job's options, presets and input files."""
