"""Every view of a run: the terminal summary, the result, the page, metrics and exports."""
