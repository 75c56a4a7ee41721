"""Compares a served model with transformers, and names the first component that differs."""
