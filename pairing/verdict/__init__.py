"""The verdict, as a pure function of a run's state: its forms, and the rules that every kind of run shares."""
