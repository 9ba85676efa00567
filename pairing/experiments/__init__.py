"""What faults do to training: fault-injection campaigns."""
