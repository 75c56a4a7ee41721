"""Prompt, engine, output: all that the ways in generate with."""
