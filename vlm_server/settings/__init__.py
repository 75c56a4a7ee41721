"""The user's settings, and the records of limits, buckets and ranks that planning derives."""
