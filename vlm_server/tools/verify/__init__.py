"""Checks that a model is served rightly, and says where it is not."""
