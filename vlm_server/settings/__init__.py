"""What the user asks for, and the limits and buckets that follow from it."""
