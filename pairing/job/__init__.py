"""What to run: options, probe keys, fault specifications and input files. Never imports torch."""
