"""Validates messages and media, and turns them into token ids, positions and image spans."""
