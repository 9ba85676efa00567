"""Whether software repeats itself: `check`, its diagnosis, `record` and `verify`."""
