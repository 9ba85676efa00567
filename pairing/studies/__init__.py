"""Work made of whole runs."""
