"""Runs step plans on a back end. Owns all device memory."""
