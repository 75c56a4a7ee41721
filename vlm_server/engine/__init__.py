"""Decides what runs in each step. Deals in ids and counts, never tensors."""
