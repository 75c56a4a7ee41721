"""One reader for each way in which checkpoints store their matrices."""
