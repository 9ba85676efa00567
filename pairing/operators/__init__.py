"""Single torch operators as data: logged, described, run again, shuffled, and computed in float64."""
