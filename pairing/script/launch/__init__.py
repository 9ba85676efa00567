"""Starts a script, tells it which instruments to install, and reads what it leaves behind."""
