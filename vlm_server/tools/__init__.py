"""The logic behind the commands other than serve."""
