"""Keeps the weights that the CPU kernels have packed on disk, for the next start."""
