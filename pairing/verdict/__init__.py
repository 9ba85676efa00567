"""The verdict, as a pure function of a run's state. `rules.judge` is the place to start."""
