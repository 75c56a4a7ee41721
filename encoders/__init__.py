"""From an image to features: geometry, pixels and the vision tower."""
