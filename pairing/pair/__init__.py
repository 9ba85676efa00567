"""One job on two nodes, compared as it runs."""
