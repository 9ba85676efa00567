"""This machine: its name, its devices, their health, and the software that can change a bit."""
