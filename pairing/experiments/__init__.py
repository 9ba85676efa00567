"""What faults do to training: fault-injection campaigns, and the scores of fine-tuned models."""
