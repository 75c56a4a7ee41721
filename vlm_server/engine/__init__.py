"""The scheduler and the processes that run it. It works with ids and counts, never tensors."""
