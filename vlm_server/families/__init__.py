"""Reads checkpoints and their configs, with one file for each model family. Imports no torch."""
