"""A short file for each architecture, and a model's fit to the settings. All without torch."""
