"""Protection for a run that has no partner: one guard a file, and the replay that they share."""
