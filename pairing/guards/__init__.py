"""Protection for a run that has no partner: the guards, and the steps that they share."""
