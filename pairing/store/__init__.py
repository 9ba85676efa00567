"""A run's events, the folder that holds them, and the state that they add up to."""
