"""A short file for each architecture, and the reading of its checkpoint. All without torch."""
