"""Fits a model to the settings and the machine, using only its config files and no torch."""
