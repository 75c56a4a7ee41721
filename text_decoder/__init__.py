"""The one decoder that every family shares."""
