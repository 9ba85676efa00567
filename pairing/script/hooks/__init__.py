"""Where Pairing gets between a script and torch or Python. A hook only tells what happened."""
