"""The ways in. No tensors."""
