"""Fits a model to the settings and the machine, from its configs alone and without torch."""
